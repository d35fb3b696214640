"""Every kind of trainer can be tuned, and then trains the same under the winner."""

import pytest
import torch
from command import report_in
from lab import row
from safetensors.torch import load_file
from tuning import EXAMPLES, TRAIN, TUNED, assert_run_trains_the_same, make_winner, python, run, tune

PADDED = ["fusion=optimizer", "checkpointing=partial", "budget=60"]
KINDS = {  # the setup, and whether the trainer's batches stay as they are
    "KTO": (TUNED, False),
    "reward": (TUNED, False),
    "DPO with precomputed references": (TUNED, False),
    "vision-language": (TUNED, False),
    "tokens": (PADDED, True),
    "seq2seq": (PADDED, True),
    "images": (PADDED, True),
    "stream": (TUNED, False),
    "QLoRA": (TUNED, False),
    "model_init": (TUNED, False),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_a_trainer_is_tuned_and_run(kind, tmp_path):
    setup, keeps_its_batches = KINDS[kind]
    assert tune(tmp_path, TRAIN, *setup, arguments=[kind]) == 0
    report = make_winner(tmp_path / "out")
    cell = row(report)
    assert (cell.id, cell.verdict, cell.logic) == (report.winner, "equivalent", "passed")
    assert ("budget" in cell.left_out) == keeps_its_batches
    assert "left out" not in assert_run_trains_the_same(tmp_path, kind)  # beyond what the sweep left out


@pytest.mark.slow
def test_dpo_in_bf16_is_judged_on_the_references_log_probabilities(tmp_path):
    assert tune(tmp_path, TRAIN, "precision=bf16", "batching=packed", "check.logic=all", arguments=["DPO"]) == 0
    cell = row(report_in(tmp_path / "out"))
    assert (cell.verdict, cell.logic) == ("equivalent", "passed")
    assert 1e-4 < cell.errors.grad < 0.05


@pytest.mark.slow
def test_the_rounding_of_long_sums_does_not_fail_dpos_logic_check(tmp_path):
    assert tune(tmp_path, TRAIN, *TUNED, arguments=["DPO on long answers"]) == 0
    cell = row(report_in(tmp_path / "out"))
    assert (cell.verdict, cell.logic) == ("equivalent", "passed"), cell.reason
    assert 0 < cell.errors.token_loss < 1e-5


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    home = tmp_path_factory.mktemp("examples")
    assert python(home, EXAMPLES / "make_inputs.py", "inputs")[0] == 0
    return home / "inputs"


@pytest.mark.xdist_group("example scripts")
@pytest.mark.parametrize("name", ["sft", "dpo", "classifier"])
@pytest.mark.slow
def test_an_example_script_trains_within_a_thousandth(name, inputs, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(inputs / "cache"))
    (tmp_path / "inputs").symlink_to(inputs)
    script = EXAMPLES / f"{name}.py"
    assert "sweeper" not in script.read_text()
    assert tune(tmp_path, script, *TUNED[:3], "budget=400") == 0
    assert {path.name for path in tmp_path.iterdir()} == {"inputs", "out"}
    assert row(report := make_winner(tmp_path / "out")).id == report.winner

    seeded = tmp_path / "seeded.py"  # `run` sets no seed, and two of the scripts draw weights before they set one
    seeded.write_text(f"import runpy, transformers\ntransformers.set_seed(0)\nrunpy.run_path({str(script)!r})")

    def trained(start, *arguments):
        status, output = start(tmp_path, seeded, "--epochs=0.5", *arguments)
        assert status == 0, output
        assert ("sweeper: training with" in output) == (start is run)
        (saved,) = (tmp_path / "trained" / name).glob("*model.safetensors")
        return torch.cat([weight.flatten() for _, weight in sorted(load_file(saved).items())])

    before, plain, tuned = trained(python, "--lr=0", "--epochs=0.01"), trained(python), trained(run)
    assert (tuned - plain).norm() < 1e-3 * (plain - before).norm()

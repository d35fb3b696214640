"""What cannot be tuned gets exit status 2, the cause, the next step and the path of its log, and leaves no file."""

import json
import re
from pathlib import Path

import pytest
from jobs import RELEASED, Job, winner
from tuning import TRAIN, run, tune

from sweeper.cli import main
from sweeper.errors import BadInput
from sweeper.records import files

TUNED = Path(__file__).parents[2] / "released/tuned"
DEEPSPEED = {"deepspeed": {"zero_optimization": {"stage": 2}}}
CAUSES = {
    ("no training",): "without calling the train() of a transformers Trainer",
    ("failing",): "FileNotFoundError: [Errno 2] No such file or directory: 'missing.jsonl'",
    ("failing step",): "ValueError: Expected input batch_size",
    ("generating",): "generates text during its step",
    ("unseeded weights",): "builds different weights each time",
    ("unseeded batches",): "builds different batches each time",
    ("plain", json.dumps(DEEPSPEED)): "uses DeepSpeed",
}


@pytest.mark.parametrize("arguments", CAUSES, ids=" ".join)
def test_the_cause_is_named(arguments, tmp_path, capfd):
    assert tune(tmp_path, TRAIN, "precision=fp32", arguments=arguments) == 2
    cause, *_, log = said = capfd.readouterr().err.partition("Error: `")[2].splitlines()
    assert CAUSES[arguments] in cause
    assert re.search(r"\. (Give|Try|For a loop|Run|Look for|Use) ", " ".join(said))
    assert len(said) <= 3
    assert Path(log.removeprefix("Its log is ")).stat().st_mode & 0o777 == 0o600
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["tune", "precision=bf16"], "Give your training command after --"),
        (["tune", "model=tiny", "--", "true"], "the command decides what is trained"),
        (["tune", "baseline.precision=fp32", "--", "true"], "the baseline is the command as it is written"),
        (["tune", "parallel=ddp", "--", "true"], "the command's launcher starts its processes"),
        (["run", str(TUNED), "model=tiny", "--", "true"], "cannot be set with `run`"),
        (["run", str(TUNED), "checkpointing=nne", "--", "true"], "Did you mean 'none'?"),
        (["run", "nowhere", "--", "true"], "There is no nowhere"),
    ],
)
def test_bad_arguments(arguments, words, capfd):
    assert main(arguments) == 2
    assert words in " ".join(capfd.readouterr().err.split())


def test_deepspeed_is_refused_by_run_and_by_the_mixin(tmp_path, monkeypatch):
    files.write(tmp_path / "winner.yaml", RELEASED)
    status, output = run(tmp_path, TRAIN, "plain", json.dumps(DEEPSPEED), out=".")
    assert (status, "uses DeepSpeed" in output) == (2, True)

    def as_under_its_launcher(_):
        monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
        return {}

    with pytest.raises(BadInput, match="uses DeepSpeed"):
        Job(keywords=as_under_its_launcher).build(tmp_path, winner())


def test_a_strict_run_ends_if_it_must_leave_out_a_part(tmp_path):
    files.write(tmp_path / "winner.yaml", RELEASED)
    status, output = run(tmp_path, TRAIN, "DPO", out=".", strict=True)
    assert (status, "Parts of the setup are left out" in output) == (2, True)
    assert not (tmp_path / "update.pt").exists()


def test_a_search_refuses_a_script_that_does_not_repeat_itself_in_its_first_cell(tmp_path, capfd):
    assert tune(tmp_path, TRAIN, arguments=["unseeded weights"]) == 2
    said = capfd.readouterr().err
    assert "builds different weights each time" in said
    assert "Starting it again" not in said
    assert [path.parent.name.partition("-")[0] for path in tmp_path.glob("out/cells/*/result.json")] == ["reference"]

"""`sweeper run --`, which tunes as it trains."""

import json

import pytest
import torch
from command import report_in
from tuning import TRAIN, python, run

from sweeper.cli import main

pytestmark = pytest.mark.usefixtures("nothing_remembered")

LONG = json.dumps({"max_steps": 14})
FSDP = {"fsdp": True, "fsdp_config": {"version": 2}}


def tuned(home, *arguments, overrides=(), **options):
    status, output = run(home, TRAIN, *arguments, out=None, overrides=["hydra.sweep.dir=out", *overrides], **options)
    assert status == 0, output
    return output


def assert_trains_the_same(home, *arguments, launcher="python", **options):
    assert python(home, TRAIN, *arguments, launcher=launcher)[0] == 0
    plain = torch.load(home / "update.pt")
    output = tuned(home, *arguments, launcher=launcher, **options)
    assert (torch.load(home / "update.pt") - plain).norm() < 1e-3 * plain.norm()
    return output


def test_it_trains_the_same_and_writes_a_folder_that_every_command_takes(tmp_path, capsys):
    output = assert_trains_the_same(tmp_path, "plain", LONG)
    settled, ended = (line for line in output.splitlines() if line.startswith("sweeper: "))
    assert settled.startswith("sweeper: settled on ")
    assert "took 14 steps" in ended
    assert "(measured)" in ended or "(estimated)" in ended

    out = tmp_path / "out"
    report = report_in(out)
    assert report.winner
    assert not report.unfinished
    assert any("batching=packed" in cell.overrides and cell.tokens_per_s for cell in report.cells)
    for command in (["report", out], ["status", out], ["compare", out, out], ["export", out, "--to", "trainer"]):
        assert main(list(map(str, command))) == 0, capsys.readouterr()
    assert report_in(out).winner == report.winner
    assert run(tmp_path, TRAIN, "plain", LONG)[0] == 0


def test_its_line_does_not_run_on_from_a_progress_bar(tmp_path):
    output = tuned(tmp_path, "plain", json.dumps({"max_steps": 14, "disable_tqdm": False}))
    assert "14/14" in output
    assert any(line.startswith("sweeper: settled on ") for line in output.splitlines())


def test_a_script_that_no_setup_beats_runs_as_written_and_its_folder_says_so(tmp_path):
    assert "the script as written, which no setup beat" in assert_trains_the_same(tmp_path, "slow when packed", LONG)
    report = report_in(tmp_path / "out")
    assert report.winner == report.baseline
    assert main(["export", str(tmp_path / "out"), "--to", "trainer"]) == 0
    assert "runs unchanged" in run(tmp_path, TRAIN, "plain")[1]


def test_without_a_name_the_folder_is_the_latest(tmp_path):
    assert run(tmp_path, TRAIN, "plain", LONG, out=None)[0] == 0
    assert report_in(tmp_path / "outputs/LATEST").winner


def test_the_next_run_of_the_job_starts_from_its_winner_and_another_job_does_not(tmp_path):
    def timed_steps():
        (path,) = (tmp_path / "cache").rglob("winners/*.json")
        return json.loads(path.read_text())["trials"][0]["seconds"]

    tuned(tmp_path, "plain", LONG)
    first = timed_steps()
    tuned(tmp_path, "plain", json.dumps({"max_steps": 14, "learning_rate": 1e-5}))
    assert timed_steps()[: len(first)] == first
    tuned(tmp_path, "every weight", LONG)
    assert len(list((tmp_path / "cache").rglob("winners/*.json"))) == 2


def test_an_option_that_is_typed_stays(tmp_path):
    tuned(tmp_path, "plain", LONG, overrides=["checkpointing=full", "budget=64"])
    candidates = [cell for cell in report_in(tmp_path / "out").cells if cell.tokens_per_s]
    assert candidates
    assert all({"checkpointing=full", "budget=64"} <= set(cell.overrides) for cell in candidates)


def test_a_script_that_asks_for_determinism_gets_no_trials_and_repeats_itself(tmp_path):
    updates = []
    for _ in range(2):
        tuned(tmp_path, "plain", json.dumps({"max_steps": 14, "full_determinism": True}))
        assert sum(bool(cell.tokens_per_s) for cell in report_in(tmp_path / "out").cells) == 1
        updates.append(torch.load(tmp_path / "update.pt"))
    assert torch.equal(*updates)


def test_a_training_that_ends_before_its_search_says_so(tmp_path):
    assert "its unfinished search had reached" in tuned(tmp_path, "plain", json.dumps({"max_steps": 2}))
    assert report_in(tmp_path / "out").unfinished


@pytest.mark.parametrize("kind", ["images", "plain module"])
def test_a_model_that_no_option_takes_runs_as_written(tmp_path, kind):
    assert "the script as written" in assert_trains_the_same(tmp_path, kind, LONG)


def test_so_does_one_that_cannot_be_sized(tmp_path):
    assert "cannot size its job" in assert_trains_the_same(tmp_path, "misleading")


def test_it_steps_down_on_a_card_that_the_script_just_fits(tmp_path):
    assert_trains_the_same(tmp_path, "small card", json.dumps({"max_steps": 14, "per_device_train_batch_size": 1}))


def test_a_folder_that_holds_a_file_of_the_same_name_is_refused_before_the_command_starts(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/report.html").write_text("mine")
    status, _ = run(tmp_path, TRAIN, "plain", out=None, overrides=["hydra.sweep.dir=out"])
    assert status == 2
    assert not (tmp_path / "update.pt").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["DPO of one layer", "QLoRA", "experts", "stream", "model_init", "tokens", "seq2seq", "vision-language"]
)
def test_other_kinds_of_script_train_the_same(tmp_path, kind):
    assert_trains_the_same(tmp_path, kind, json.dumps({"max_steps": 8}))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "arguments"), [("plain", {}), ("DPO of one layer", {}), ("every weight", FSDP)])
def test_all_ranks_switch_together(tmp_path, kind, arguments):
    arguments = json.dumps({"max_steps": 8} | arguments)
    assert python(tmp_path, TRAIN, kind, arguments, launcher="torchrun")[0] == 0
    plain = torch.load(tmp_path / "update.pt")
    output = tuned(tmp_path, kind, arguments, "3", launcher="torchrun")
    assert output.count("step 8 is under") == 2
    assert (torch.load(tmp_path / "update.pt") - plain).norm() < 1e-3 * plain.norm()

"""`tune` and `run --` on trainers that generate."""

import json

import pytest
import torch
from command import report_in
from grpo_jobs import FAULTS, SCORING
from lab import rows
from tuning import TRAIN, assert_run_trains_the_same, make_winner, python, run, tune

pytestmark = pytest.mark.usefixtures("nothing_remembered")

SETUP = "generation=graphs", "batching=packed", "prefix=shared"


@pytest.mark.parametrize("kind", ["GRPO", "RLOO", pytest.param("GRPO in bf16", marks=pytest.mark.slow)])
def test_a_setup_is_judged_on_recorded_rollouts_and_both_halves_are_timed(tmp_path, capfd, kind):
    assert tune(tmp_path, TRAIN, *SETUP, arguments=[kind]) == 0
    (row,) = rows(report_in(tmp_path / "out"))
    assert row.verdict == "equivalent", row.reason
    assert row.generating_s > 0
    assert row.training_s > 0
    assert "generating s" in capfd.readouterr().out
    assert not any(SCORING in log.read_text() for log in tmp_path.glob("out/cells/*/log.txt"))


@pytest.mark.slow
def test_so_it_is_without_a_limit_on_the_answers(tmp_path):
    unlimited = {"max_completion_length": None, "generation_kwargs": {"max_length": 64}}
    assert tune(tmp_path, TRAIN, *SETUP, arguments=["GRPO", json.dumps(unlimited)]) == 0
    assert [row.verdict for row in rows(report_in(tmp_path / "out"))] == ["equivalent"]


@pytest.mark.slow
def test_a_search_finds_a_winner_that_trains_the_same(tmp_path):
    assert tune(tmp_path, TRAIN, arguments=["GRPO"]) == 0
    row = next(row for row in rows(report_in(tmp_path / "out")) if "generation=graphs" in row.overrides)
    make_winner(tmp_path / "out", *row.overrides)
    assert "generation=graphs" in assert_run_trains_the_same(tmp_path, "GRPO").splitlines()[-1]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_different(tmp_path, fault):
    tune(tmp_path, TRAIN.with_name("planted_generation.py"), "generation=graphs", arguments=[fault, "GRPO"])
    (row,) = rows(report_in(tmp_path / "out"))
    assert (row.verdict, row.diagnosis.check) == ("different", "generation"), row.reason
    assert ("in a later step" in row.reason) == (fault == "stale weights")


@pytest.mark.parametrize("switches", [(), ("1",)], ids=["its own search", "random switches"])
def test_a_run_that_tunes_itself_trains_the_same(tmp_path, switches):
    arguments = "GRPO", '{"max_steps": 6}'
    assert python(tmp_path, TRAIN, *arguments)[0] == 0
    plain = torch.load(tmp_path / "update.pt")
    status, output = run(tmp_path, TRAIN, *arguments, *switches, out=None)
    assert status == 0, output
    assert (torch.load(tmp_path / "update.pt") - plain).norm() < 1e-3 * plain.norm()
    assert output.count(SCORING) == 6
    assert "generation=graphs" in output
    assert "s on generating and scoring, and" in output.splitlines()[-1]


@pytest.mark.slow
def test_so_it_does_under_ddp(tmp_path):
    assert python(tmp_path, TRAIN, "GRPO", launcher="torchrun")[0] == 0
    plain = torch.load(tmp_path / "update.pt")
    status, output = run(tmp_path, TRAIN, "GRPO", out=None, launcher="torchrun")
    assert status == 0, output
    assert (torch.load(tmp_path / "update.pt") - plain).norm() < 1e-3 * plain.norm()
    assert "generation=graphs" in output.splitlines()[-1]

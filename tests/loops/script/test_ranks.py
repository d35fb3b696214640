"""`tune` and `run` on a command of two ranks."""

import json

import pytest
from jobs import token_rows
from lab import row
from tuning import TRAIN, TUNED, assert_run_trains_the_same, make_winner, tune

pytestmark = pytest.mark.slow

ONE_EPOCH = {"max_steps": -1, "num_train_epochs": 1}
FSDP = {"fsdp": True, "fsdp_config": {"version": 2}}


def tuned(home, kind, arguments, *overrides):
    arguments = kind, json.dumps(arguments)
    assert tune(home, TRAIN, *TUNED, *overrides, arguments=arguments, launcher="torchrun") == 0
    report = make_winner(home / "out")
    assert (row(report).id, row(report).logic) == (report.winner, "passed")
    assert "left out" not in assert_run_trains_the_same(home, *arguments, launcher="torchrun")
    return report


def test_of_ddp_a_cell_runs_one_rank_and_the_estimate_counts_all(tmp_path):
    report = tuned(tmp_path, "plain", ONE_EPOCH)
    assert (row(report).processes, row(report).left_out) == (1, {})
    assert (report.estimate.gpus, report.estimate.steps) == (2, 2)
    assert report.estimate.tokens == pytest.approx(sum(len(each["input_ids"]) for each in token_rows()), abs=1)
    assert any("Cells ran 1 of its 2 processes" in note for note in report.notes)


@pytest.mark.parametrize(("kind", "arguments"), [("loaded in shards", {}), ("DPO of one layer", FSDP)])
def test_of_fsdp_a_cell_runs_all_ranks(kind, arguments, tmp_path):
    report = tuned(tmp_path, kind, ONE_EPOCH | arguments)
    assert {cell.processes for cell in report.cells} == {2}
    assert ("budget" in row(report).left_out) == ("DPO" in kind)
    assert (report.estimate.gpus, report.estimate.steps) == (2, 2)
    if "DPO" not in kind:
        assert report.estimate.tokens == pytest.approx(sum(len(each["input_ids"]) for each in token_rows()), abs=1)

"""Cells of several processes, with real gloo."""

import pytest
from lab import TASK, row, rows
from model_types import LENGTHS, tiny_model

pytestmark = [pytest.mark.xdist_group("ranks"), pytest.mark.usefixtures("forked_ranks")]


@pytest.mark.slow
def test_unequal_ranks_match_the_one_process_reference(lab):
    workload = lab.sweep("parallel=none,ddp,zero", "baseline.parallel=ddp", "budget=150", "baseline.budget=150")
    assert [(cell.verdict, cell.logic) for cell in rows(workload)] == [("equivalent", "passed")] * 3
    alone, zero = row(workload, "parallel=none"), row(workload, "parallel=zero")
    assert zero.tokens_per_s_per_gpu == zero.tokens_per_s / 2
    assert "2 processes exchanged gradients through gloo" in " ".join(zero.proofs)
    assert (alone.speedup, "is not ranked" in alone.reason) == (None, True)


def test_a_rank_that_gets_no_examples_changes_nothing(lab):
    overrides = TASK, "parallel=ddp", "step_tokens=2"  # one example per timed step
    workload = lab.sweep(*overrides)
    losses = [lab.folder.cell(key).read_result().speed.losses for key in (row(workload).id, workload.baseline)]
    assert row(workload).verdict == "equivalent"
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.slow
def test_weights_that_text_never_reaches_do_not_stall_the_exchange(lab):
    tiny_model("git").save_pretrained(lab.path / "git")  # it keeps the projection of its images
    (lab.path / "lengths.csv").write_text(LENGTHS)
    data = "data=benchmark", f"data.lengths={lab.path / 'lengths.csv'}", "step_tokens=160"
    cell = row(lab.sweep(f"model={lab.path / 'git'}", *data, "parallel=ddp"))
    assert cell.verdict == "equivalent", cell.reason


def test_a_rank_that_dies_ends_the_cell(lab):
    cell = row(lab.sweep("parallel=ddp", "kernels.patch=mishaps.segfaults"))
    assert (cell.status, "killed by signal 11" in cell.reason) == ("crashed", True)

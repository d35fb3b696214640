"""Users' own tasks."""

import pytest
from lab import TASK, row, rows

from sweeper.errors import BadInput
from sweeper.launch import stages


def test_the_generic_groups_apply_and_the_others_say_why_not(lab):
    workload = lab.sweep(TASK, "precision=fp32,bf16", "checkpointing=none", "budget=90", "batching=padded,packed")
    assert [(cell.verdict, cell.logic) for cell in rows(workload, "batching=padded")] == [("equivalent", "passed")] * 2
    assert all("is for the built-in language model" in cell.reason for cell in rows(workload, "batching=packed"))
    assert any("layer calls were recomputed" in proof for proof in workload.cell(workload.baseline).proofs)


def test_task_keys_make_workloads_and_knobs_make_setups(lab):
    lab.sweep(TASK, "+task.width=8,24", "+knobs.by_hand=true", "+knobs.wrongly=true,false")
    workloads = stages.judged(lab.folder, lab.manifest).workloads
    assert [workload.name.split()[-1] for workload in workloads] == ["+task.width=8", "+task.width=24"]
    for workload in workloads:
        assert row(workload, "+knobs.wrongly=false").verdict == "equivalent"
        assert row(workload, "+knobs.wrongly=true").verdict == "different"


def test_examples_that_differ_between_processes_are_noticed(lab):
    workload = lab.sweep("task._target_=tasks.Unseeded")
    assert "saw other examples" in row(workload).reason


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["task._target_=tasks.Incomplete"], "exactly one of loss and step"),
        (["task._target_=tasks.nn.Linear"], "not a subclass of sweeper.Task"),
        ([TASK, "+task.widht=3"], "widht"),
        ([TASK, "+knobs.fast=true"], "fast"),
        (["+task.width=3"], "names none"),
        (["optimizer._target_=torch.optim.SGD", "+optimizer.args.momentun=0.9"], "momentun"),
    ],
)
def test_a_bad_task_or_optimizer_is_refused_before_any_cell(lab, overrides, words):
    with pytest.raises(BadInput, match=words):
        lab.plan(*overrides)

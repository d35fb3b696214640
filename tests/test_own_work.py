"""Users' own tasks and optimizers, and the worked examples."""

import os

import pytest
import torch
from lab import QUICK, row, rows

from sweeper.errors import BadInput
from sweeper.report import outputs, wording

OWN = "task._target_=tasks.Regression"


def test_the_generic_groups_apply_and_the_others_say_why_not(lab):
    workload = lab.sweep(OWN, "precision=fp32,bf16", "checkpointing=none", "budget=90", "batching=padded,packed")
    assert [(cell.verdict, cell.logic) for cell in rows(workload, "batching=padded")] == [("equivalent", "passed")] * 2
    assert all("is for the built-in language model" in cell.reason for cell in rows(workload, "batching=packed"))
    assert any("layer calls were recomputed" in proof for proof in workload.cell(workload.baseline).proofs)


def test_task_keys_make_workloads_and_knobs_make_setups(lab):
    lab.sweep(OWN, "+task.width=8,24", "+knobs.by_hand=true", "+knobs.wrongly=true,false")
    workloads = outputs.build(lab.folder, lab.manifest).workloads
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
        ([OWN, "+task.widht=3"], "widht"),
        ([OWN, "+knobs.fast=true"], "fast"),
        (["+task.width=3"], "names none"),
        (["optimizer._target_=torch.optim.SGD", "+optimizer.args.momentun=0.9"], "momentun"),
    ],
)
def test_a_bad_task_or_optimizer_is_refused_before_any_cell(lab, overrides, words):
    with pytest.raises(BadInput, match=words):
        lab.plan(*overrides)


def test_muon_takes_the_layers_matrices_and_adamw_the_rest(lab):
    training, _ = lab.build("optimizer=muon", "adapter=full")
    by_kind = {type(optimizer): optimizer.param_groups[0]["params"] for optimizer in training.optimizers}
    assert len(by_kind[torch.optim.Muon]) == 2 * 7
    assert sorted(weight.ndim for weight in by_kind[torch.optim.AdamW]) == [1] * 5 + [2] * 2


@pytest.mark.parametrize(
    "overrides", [["optimizer=muon"], ["optimizer._target_=torch.optim.SGD", "+optimizer.args.momentum=0.9"]]
)
def test_other_optimizers_pass_the_update_check_and_can_fail_it(lab, overrides):
    workload = lab.sweep(*overrides, "adapter=full", "precision=bf16,bf16-pure", "optimizer.lr=1e-4")
    assert row(workload, "precision=bf16").verdict == "equivalent"
    assert row(workload, "precision=bf16-pure").diagnosis.check == "update"


def test_a_run_that_does_not_repeat_itself_is_reported(lab):
    workload = lab.sweep("deterministic=true,false", "kernels.patch=patches.honest_norm,patches.faint_noise")
    exact = {cell.overrides[-1]: cell.bit_exact for cell in rows(workload, "deterministic=true")}
    assert exact == {"kernels.patch=patches.honest_norm": True, "kernels.patch=patches.faint_noise": False}
    assert sum("in speed" in finding and "it-exact" in finding for finding in wording.findings(workload)) == 2
    assert os.environ.pop("CUBLAS_WORKSPACE_CONFIG") == ":4096:8"


@pytest.fixture
def example(lab, monkeypatch):
    """Without compilation, which is slow and has its own tests."""
    monkeypatch.setattr("lab.QUICK", [word for word in QUICK if not word.startswith("step_tokens")])

    def sweep(name, *overrides):
        with torch.compiler.set_stance("force_eager"):
            lab.sweep(f"+experiment={name}", *overrides)
        return outputs.build(lab.folder, lab.manifest).workloads

    return sweep


def verdicts(workload):
    return {cell.name: cell.verdict for cell in workload.cells if cell.name and cell.status == "ok"}


def test_compile_check(example, lab):
    short, long = example("compile_check", "task.width=32", "task.depth=1")
    assert (verdicts(short), verdicts(long)) == (
        {"eager": "equivalent"},
        {"at_32k": "equivalent", "at_48k": "equivalent"},
    )
    distances = (lab.folder.cell(short.baseline).distances).read_text()
    assert "feedback.weight" in distances
    assert "embed_tokens" not in short.cell(short.baseline).errors.worst_tensor


def test_fixed_point(example):
    (workload,) = example("fixed_point")
    assert verdicts(workload) == {"eager": "equivalent", "bf16": "equivalent", "drowned": "different"}
    assert "the cosine with fp32 is" in row(workload, role="control").reason
    assert "iterations/s" in wording.conclusion(workload)


def test_gpt2_exact(example):
    (workload,) = example("gpt2_exact")
    exact = {cell.name: cell.bit_exact for cell in rows(workload, "deterministic=true") if cell.status == "ok"}
    assert exact == {"fp32": True, "fp16": True, "bf16": True}

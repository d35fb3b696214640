"""A user's patch meets in the check what it would meet in training, and may rearrange the model as it likes."""

import pytest
import torch
from lab import Lab, row, rows
from planted import BUDGET
from planted_patches import CASES

from sweeper.judge.distances import later_steps
from sweeper.report.outputs import gather

SMALL = "model=qwen2", "model.shape.num_hidden_layers=1"

pytestmark = pytest.mark.xdist_group("user_patches")


def controls(lab, cases, *overrides):
    """The cases' rows, by name. Controls are checked like any cell, and not timed."""
    uses = {name: {"use": [f"budget={BUDGET}", *case]} for name, case in cases.items()}
    lab.option("experiment", "planted", {"controls": uses}, "# @package _global_\n")
    return {cell.name: cell for cell in rows(lab.sweep("+experiment=planted", *overrides), role="control")}


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    cases = {name: case.overrides for name, case in CASES.items()}
    return controls(Lab(tmp_path_factory.mktemp("planted")), cases, *SMALL, "step_tokens=520")


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.faulty])
@pytest.mark.slow
def test_a_fault_is_rejected_by_the_check_for_its_kind(judged, name):
    cell = judged[name]
    assert (cell.verdict, cell.diagnosis and cell.diagnosis.check) == ("different", CASES[name].check), cell.reason


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.faulty])
@pytest.mark.slow
def test_an_honest_patch_is_equivalent(judged, name):
    assert (judged[name].verdict, judged[name].logic) == ("equivalent", "passed"), judged[name].reason


@pytest.mark.slow
def test_a_wrong_loss_on_right_predictions_is_a_forward_fault_in_the_loss(judged):
    cell = judged["loss_too_high_by_5_percent"]
    assert (cell.diagnosis.direction, cell.diagnosis.layer) == ("forward", None)
    assert "the forward pass is off, in the loss" in cell.reason


@pytest.mark.slow
def test_a_patch_does_not_outlive_its_cell(judged):
    assert torch.optim.AdamW.__module__ == "torch.optim.adamw"
    assert "step" not in vars(torch.optim.AdamW) or hasattr(torch.optim.AdamW.step, "hooked")
    assert torch.nn.utils.clip_grad_norm_ is torch.nn.utils.clip_grad.clip_grad_norm_
    assert torch.nn.Dropout.forward.__module__ == "torch.nn.modules.dropout"


def test_merged_weights_are_different_under_an_optimizer_that_is_not_elementwise(lab):
    cases = {"merged": CASES["gate_and_up_merged"].overrides}
    cell = controls(lab, cases, *SMALL, "adapter=full", "optimizer=muon")["merged"]
    assert (cell.logic, cell.diagnosis.check) == ("passed", "update")


def test_the_nested_adapters_of_experts_keep_their_names_inside_a_wrapper(lab):
    cell = controls(lab, {"wrapped": CASES["modules_wrapped"].overrides}, "model=moe")["wrapped"]
    assert (cell.verdict, cell.logic) == ("equivalent", "passed"), cell.reason


def test_only_a_cell_with_the_users_code_pays_for_the_further_steps(lab):
    workload = lab.sweep(*SMALL, "kernels.patch=planted_patches.modules_wrapped")
    results = gather(lab.folder, lab.manifest.studies[0])
    steps = [len(list(later_steps(results.distances[cell]))) for cell in (workload.baseline, row(workload).id)]
    assert steps == [1, 4]
    assert not results.by_cell[workload.baseline].dry_run

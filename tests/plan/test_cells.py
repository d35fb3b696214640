"""A workload's first cells."""

from dataclasses import replace

import pytest

from sweeper.config import DeviceKind, Machine
from sweeper.options.precision import Dtype
from sweeper.plan.cells import plan_study


def test_a_key_meant_for_the_candidates_reaches_neither_reference_nor_baseline(lab):
    study = lab.plan("precision.dtype=bf16", "baseline.checkpointing=none")
    dtypes = {cell.roles[0]: cell.choice.setup.precision.dtype for cell in study.cells}
    assert dtypes == {"reference": Dtype.fp32, "yardstick": Dtype.bf16, "baseline": Dtype.fp32, "candidate": Dtype.bf16}
    assert study.find("baseline").choice.options["checkpointing"] == "none"


@pytest.mark.parametrize(
    ("machine", "mode"),
    [
        (Machine(DeviceKind.cuda, "a card", 80), "above"),
        (Machine(DeviceKind.cuda, "a small card", 24), "full"),
        (Machine(DeviceKind.cuda), "full"),
        (Machine(DeviceKind.cpu, "a host", 500), "full"),
    ],
)
def test_the_reference_keeps_short_examples_activations_only_on_a_gpu_with_room(lab, machine, mode):
    planned = lab.plan("precision=bf16")
    model = replace(planned.prepared.model, parameters=4 * 10**9, hidden=2560, layers=36)
    study = plan_study(planned.request, replace(planned.prepared, machine=machine, model=model), lab.manifest.settings)
    choice = study.find("reference").choice
    assert (choice.setup.checkpointing.mode, choice.options["checkpointing"]) == (mode, mode)
    assert model.fp32_activations_gb(0, kept=choice.setup.threshold_tokens) < 4.1


def test_the_ladder_shrinks_for_a_smoke_test(lab):
    study = lab.plan("+experiment=ladder", "model=qwen3-4b", "data=benchmark", "shrink=64", "step_tokens=32768")
    budgets = {cell.choice.name: cell.choice.setup.budget.tokens for cell in study.cells if cell.timing}
    assert budgets == {"A": 256, "B": 256, "C": 128, "D": 128, "E": 192}
    assert (study.prepared.workload.step_tokens, study.prepared.model.layers) == (512, 4)
    assert study.find("baseline").choice.name == "A"

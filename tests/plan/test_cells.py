"""A workload's first cells."""

from sweeper.options.precision import Dtype


def test_a_key_meant_for_the_candidates_reaches_neither_reference_nor_baseline(lab):
    study = lab.plan("precision.dtype=bf16", "baseline.checkpointing=none")
    dtypes = {cell.roles[0]: cell.choice.setup.precision.dtype for cell in study.cells}
    assert dtypes == {"reference": Dtype.fp32, "yardstick": Dtype.bf16, "baseline": Dtype.fp32, "candidate": Dtype.bf16}
    assert study.find("baseline").choice.options["checkpointing"] == "none"


def test_the_ladder_shrinks_for_a_smoke_test(lab):
    study = lab.plan("+experiment=ladder", "model=qwen3-4b", "data=benchmark", "shrink=64", "step_tokens=32768")
    budgets = {cell.choice.name: cell.choice.setup.budget.tokens for cell in study.cells if cell.timing}
    assert budgets == {"A": 256, "B": 256, "C": 128, "D": 128, "E": 192}
    assert (study.prepared.workload.step_tokens, study.prepared.model.layers) == (512, 4)
    assert study.find("baseline").choice.name == "A"

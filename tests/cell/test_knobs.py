"""A task's knobs are the user's code, and meet the same checks as a patch."""

from lab import row

WAYS = {
    "rate_in_a_closure": None,
    "other_rate": "randomness",
    "no_dropout": "randomness",
    "other_optimizer": "update",
    "gradient_not_accumulated": "logic",
    "cache_misses_the_fused_optimizers_step": "logic",
}


def test_faults_that_one_step_hides_are_rejected(lab):
    setup = "budget=4096", "checkpointing=none", "fusion=optimizer"
    workload = lab.sweep("task._target_=knobbed.Knobbed", f"+knobs.way={','.join(WAYS)}", *setup)
    cells = {way: row(workload, f"+knobs.way={way}") for way in WAYS}
    assert {way: cell.diagnosis and cell.diagnosis.check for way, cell in cells.items()} == WAYS
    assert cells["rate_in_a_closure"].verdict == "equivalent"


def test_a_twin_runs_for_a_knob_that_does_not_lead(lab):
    workload = lab.sweep("task._target_=tasks.Regression", "+knobs.by_hand=true", "precision=bf16", "budget=1")
    assert row(workload).logic == "passed"

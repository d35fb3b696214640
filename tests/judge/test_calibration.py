"""Planted faults are rejected, and correct rewrites are not."""

import pytest
from calibration import run_cases
from lab import SHAPES

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["qwen2", "moe"])
def test_planted_faults_are_rejected_and_honest_rewrites_are_not(lab, name):
    outcomes = list(run_cases(lab, SHAPES[name]["model_type"], f"model={name}"))
    assert not [outcome for outcome in outcomes if outcome.ours and not outcome.faulty]
    assert not [outcome for outcome in outcomes if outcome.faulty and not outcome.ours and outcome.fp32_change >= 1e-3]
    missed = {outcome.name for outcome in outcomes if outcome.faulty and not outcome.ours}
    assert missed <= {"only_in_bf16_2_percent", "rope_frequencies_in_tf32"}  # which leave fp32 all but unchanged


def test_a_patch_meets_padding_even_if_the_first_step_has_none(lab):
    (outcome,) = run_cases(lab, "llama", "model=llama", "seed=7", names=["only_with_unequal_lengths"])
    assert outcome.ours


def test_a_gradient_that_nearly_cancels_passes_and_one_that_is_merely_small_is_still_checked(lab):
    (honest,) = run_cases(lab, "qwen3_5_text", "model=qwen3.5", "seed=2", names=["plain"])
    (faulty,) = run_cases(lab, "gemma2", "model=gemma", names=["one_tensor_off_by_a_thousandth"])
    assert (honest.ours, faulty.ours) == (None, "logic")

"""Dropout with other masks than the reference's is judged by its statistics."""

import numpy as np
import pytest

from sweeper.config import Check
from sweeper.judge.behaviour import randomness
from sweeper.records import Result
from sweeper.records.results import DropoutSamples, Randomness

PRETRAINED = np.array([0.216, 0.209, 0.166, 0.343, 0.145, 0.614, 0.257, 0.214])  # SmolLM2-135M's, at a rate of 0.1


def failures(own_spreads, reference_spreads):
    cell, reference = (
        Result("ok", randomness=Randomness({}, drops=True, samples=DropoutSamples([loss], [0], [0, 0], list(spreads))))
        for loss, spreads in ((1, own_spreads), (2, reference_spreads))
    )
    return list(randomness(cell, reference, Check()))


@pytest.mark.parametrize("share", [0, 0.05, 20])
def test_masks_that_vary_too_little_or_too_much_are_found_although_the_references_spread_is_noisy(share):
    (failure,) = failures(share * PRETRAINED[::-1], PRETRAINED)
    assert failure.diagnosis.check == "randomness"


def test_other_masks_at_the_same_rate_are_all_but_never_rejected():
    logs = np.log(PRETRAINED)
    draws = np.random.default_rng(0).lognormal(logs.mean(), logs.std(), (5000, 2, len(logs)))
    assert sum(bool(failures(*pair)) for pair in draws.tolist()) <= 2


def test_spreads_that_are_only_rounding_agree():
    assert not failures([0] * 8, [1e-6] * 8)

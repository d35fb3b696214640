"""Speedups, their intervals, and when re-timing may stop."""

import numpy as np
import pytest

from sweeper import statistics
from sweeper.config import DeviceKind
from sweeper.records.results import Result, Speed


def test_a_lead_that_differs_from_step_to_step_is_no_noise():
    rounds = {"cudnn": [1.359, 1.405, 1.364, 1.402], "flash": [1.417, 1.538, 1.414, 1.521]}  # from an H100
    assert statistics.settled(Result("ok", rounds=rounds, cycle=2), DeviceKind.cuda)
    assert not statistics.settled(Result("ok", rounds=rounds, cycle=4), DeviceKind.cuda)  # no step has come twice


def test_steps_count_alike_however_often_each_came():
    job = Result("ok", rounds={"cell": [1] * 10, "baseline": [16, 1, 1, 1] * 2 + [16, 1]}, cycle=4)
    assert statistics.paired([job], "cell", "baseline").value == pytest.approx(2)


@pytest.mark.parametrize(("freedom", "tabled"), [(2, 4.303), (4, 2.776), (10, 2.228), (100, 1.984), (np.inf, 1.96)])
def test_intervals_follow_students_t(freedom, tabled):
    assert np.log(statistics._ratio(0, (1, freedom)).high) == pytest.approx(tabled, rel=1e-3)


def test_the_interval_holds_the_true_speedup_as_often_as_it_says():
    generator = np.random.default_rng(0)

    def speed(factor):
        seconds = np.array([1, 2, 1.5, 1]) / factor * generator.lognormal(0, 0.05, (3, 4))
        return Speed([100] * 4, [1] * 4, seconds.tolist(), 0)

    ratios = [statistics.speedup(speed(1.3), speed(1), DeviceKind.cuda) for _ in range(1000)]
    assert 0.94 <= np.mean([ratio.low <= 1.3 <= ratio.high for ratio in ratios]) < 1

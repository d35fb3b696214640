"""How sure a speed-up is."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from sweeper.records.results import Speed

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Ratio:
    value: float
    low: float
    high: float


def speedup(cell: Speed, baseline: Speed) -> Ratio:
    """Welch's interval, on the logarithm of the ratio."""
    (own, own_freedom), (base, base_freedom) = _variance(cell), _variance(baseline)
    value = cell.tokens_per_s / baseline.tokens_per_s
    if not own + base:
        return Ratio(value, value, value)
    freedom = (own + base) ** 2 / (own**2 / own_freedom + base**2 / base_freedom)
    margin = math.exp(student_t((1 + CONFIDENCE) / 2, freedom) * math.sqrt(own + base))
    return Ratio(value, value / margin, value * margin)


def student_t(probability: float, freedom: float) -> float:
    """A quantile of Student's t, by Fisher's series: within 1% from 2 degrees of freedom."""
    z = NormalDist().inv_cdf(probability)
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return z + sum(term / freedom**power for power, term in enumerate(terms, start=1))


def _variance(speed: Speed) -> tuple[float, int]:
    """Of the mean log time, with its degrees of freedom. Steps differ in size, so each is held to its own mean."""
    times = np.log(speed.passes_s)
    passes, steps = times.shape
    by_step = float(times.var(axis=0, ddof=1).mean()) / times.size
    # A busy machine slows whole passes at once, and then the steps are not independent.
    by_pass = float(times.mean(axis=1).var(ddof=1)) / passes
    return max(by_step, by_pass), (passes - 1) * steps

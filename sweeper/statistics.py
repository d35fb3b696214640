"""How sure a speed-up is."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from sweeper.records.config.settings import DeviceKind
from sweeper.records.results import Speed

CONFIDENCE = 0.95

# Noise that no timing shows from within, as standard deviations of its logarithm: between two processes that run
# minutes apart, and between two that take turns. A CPU is shared with other work; a GPU seldom is.
APART = {DeviceKind.cpu: 0.05, DeviceKind.cuda: 0.007}
IN_TURNS = {DeviceKind.cpu: 0.007, DeviceKind.cuda: 0.003}

FEWEST_ROUNDS, MOST_ROUNDS = 4, 60
PRECISE = 0.025  # a margin at which a gain of 10% clears select.min_gain
DECIDED = 0.1  # a lead that needs no more precision


@dataclass(frozen=True)
class Ratio:
    value: float
    low: float
    high: float


def speedup(cell: Speed, baseline: Speed, device: DeviceKind) -> Ratio:
    """Of two timings taken apart. Welch's interval, on the logarithm of the ratio."""
    (own, own_freedom), (base, base_freedom) = _variance(cell), _variance(baseline)
    freedom = (own + base) ** 2 / (own**2 / own_freedom + base**2 / base_freedom) if own + base else math.inf
    return _ratio(math.log(cell.tokens_per_s / baseline.tokens_per_s), own + base, freedom, 2 * APART[device] ** 2)


def paired(cell_s: list[float], baseline_s: list[float], device: DeviceKind | None = None) -> Ratio:
    """Of two timings taken in turns, round by round."""
    logs = np.log(baseline_s) - np.log(cell_s)
    unseen = 2 * IN_TURNS[device] ** 2 if device else 0
    return _ratio(float(logs.mean()), float(logs.var(ddof=1)) / len(logs), len(logs) - 1, unseen)


def order(contenders: list[str], round_index: int) -> list[str]:
    """There and back again, which cancels a steady drift."""
    return contenders[:: -1 if round_index % 2 else 1]


def settled(rounds: list[list[float]], out_of_time: bool = False) -> bool:
    """Whether a rematch has told each contender from the fastest, or shown that there is little to tell."""
    done = len(rounds[0])
    if done < FEWEST_ROUNDS or done % 2:
        return False
    ratios = [paired(min(rounds, key=sum), other) for other in rounds]
    known = all(ratio.high / ratio.value < 1 + PRECISE or ratio.low > 1 + DECIDED for ratio in ratios)
    return known or out_of_time or done >= MOST_ROUNDS


def _ratio(logarithm: float, variance: float, freedom: float, unseen_variance: float) -> Ratio:
    tail = (1 + CONFIDENCE) / 2
    margin = math.sqrt(student_t(tail, freedom) ** 2 * variance + NormalDist().inv_cdf(tail) ** 2 * unseen_variance)
    return Ratio(math.exp(logarithm), math.exp(logarithm - margin), math.exp(logarithm + margin))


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

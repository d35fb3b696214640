"""How sure a speed-up is."""

import math
from dataclasses import dataclass
from statistics import NormalDist, fmean

import numpy as np

from sweeper.config.settings import DeviceKind
from sweeper.records.results import Result, Speed

CONFIDENCE = 0.95

# What no timing shows from within: a process's own luck, as the standard deviation of its speed's logarithm.
# On a CPU, the layout of its heap decides how many page faults each step takes, for as long as it lives.
LUCK = {DeviceKind.cpu: 0.05, DeviceKind.cuda: 0.007}
LUCK_WEIGHT = 2  # in heats, against the scatter that a rematch's heats really show

FEWEST_ROUNDS, MOST_ROUNDS = 4, 60
PRECISE = {DeviceKind.cpu: 0.05, DeviceKind.cuda: 0.025}  # a margin past which more rounds of a heat add little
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
    luck = 2 * LUCK[device] ** 2
    return _ratio(math.log(cell.tokens_per_s / baseline.tokens_per_s), (own + base, freedom), (luck, math.inf))


def paired(heats: list[Result], cell: str, baseline: str, device: DeviceKind | None = None) -> Ratio:
    """Of two timings taken in turns. Each heat has fresh processes, whose luck counts if `device` is given."""
    means, variances, freedoms = zip(*(_lead(heat, cell, baseline) for heat in heats), strict=True)
    count, mean = len(heats), fmean(means)
    expected = 2 * LUCK[device] ** 2 if device else 0
    luck_freedom = LUCK_WEIGHT + count - 1
    luck = (LUCK_WEIGHT * expected + sum((each - mean) ** 2 for each in means)) / luck_freedom
    return _ratio(mean, (sum(variances) / count**2, sum(freedoms)), (luck / count, luck_freedom))


def order(contenders: list[str], round_index: int) -> list[str]:
    """There and back again, which cancels a steady drift."""
    return contenders[:: -1 if round_index % 2 else 1]


def settled(heat: Result, device: DeviceKind, out_of_time: bool = False) -> bool:
    """Whether a heat has told each contender from the fastest, or shown that there is little to tell."""
    done = min(map(len, heat.rounds.values()))
    if done < FEWEST_ROUNDS or done % 2:
        return False
    fastest = min(heat.rounds, key=lambda cell: sum(heat.rounds[cell]))
    ratios = [paired([heat], fastest, other) for other in heat.rounds]
    known = all(ratio.high / ratio.value < 1 + PRECISE[device] or ratio.low > 1 + DECIDED for ratio in ratios)
    return known or out_of_time or done >= MOST_ROUNDS


def _ratio(logarithm: float, *noises: tuple[float, float]) -> Ratio:
    """Each noise is a variance and its degrees of freedom."""
    tail = (1 + CONFIDENCE) / 2
    margin = math.sqrt(sum(student_t(tail, freedom) ** 2 * variance for variance, freedom in noises))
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


def _lead(heat: Result, cell: str, baseline: str) -> tuple[float, float, int]:
    """The logarithm of a ratio of speeds, with its variance and degrees of freedom.

    A lead that differs from step to step is no noise, so once every step has come twice, each is held to its own mean.
    """
    leads = [math.log(theirs / own) for own, theirs in zip(heat.rounds[cell], heat.rounds[baseline], strict=True)]
    cycle = heat.cycle if len(leads) >= 2 * heat.cycle else 1
    by_step = [leads[start::cycle] for start in range(cycle)]
    means, freedom = list(map(fmean, by_step)), len(leads) - cycle
    scatter = sum((lead - means[index % cycle]) ** 2 for index, lead in enumerate(leads)) / freedom
    return fmean(means), scatter * sum(1 / len(step) for step in by_step) / cycle**2, freedom


def _variance(speed: Speed) -> tuple[float, int]:
    """Of the mean log time, with its degrees of freedom. Steps differ in size, so each is held to its own mean."""
    times = np.log(speed.passes_s)
    passes, steps = times.shape
    by_step = float(times.var(axis=0, ddof=1).mean()) / times.size
    # A busy machine slows whole passes at once, and then the steps are not independent.
    by_pass = float(times.mean(axis=1).var(ddof=1)) / passes
    return max(by_step, by_pass), (passes - 1) * steps

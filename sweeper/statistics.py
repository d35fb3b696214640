"""Confidence intervals for speed-ups, and the stopping rule for interleaved re-timing."""

import math
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from sweeper.config import DeviceKind
from sweeper.records import Result, Speed

CONFIDENCE = 0.95

# Per-process variation, which no timing within one process can show, as the standard deviation of log speed.
# On a CPU, a process's heap layout decides how many page faults each step takes, for its whole life.
PROCESS_STD = {DeviceKind.cpu: 0.05, DeviceKind.cuda: 0.007}
PRIOR_WEIGHT = 2  # that prior counts as this many re-timing jobs, against the scatter seen between jobs

MIN_ROUNDS = 4
MAX_ROUNDS = 60
PRECISE_MARGIN = {DeviceKind.cpu: 0.05, DeviceKind.cuda: 0.025}  # within this margin, more rounds add little
DECISIVE_LEAD = 0.1  # a lead that needs no more precision


@dataclass(frozen=True)
class Ratio:
    value: float
    low: float
    high: float


def speedup(cell: Speed, baseline: Speed, device: DeviceKind) -> Ratio:
    """Speed ratio of two separate timings, with Welch's interval on its logarithm."""
    own, own_freedom = _variance(cell)
    base, base_freedom = _variance(baseline)
    freedom = (own + base) ** 2 / (own**2 / own_freedom + base**2 / base_freedom) if own + base else math.inf
    process_noise = 2 * PROCESS_STD[device] ** 2, math.inf
    return _ratio(math.log(cell.tokens_per_s / baseline.tokens_per_s), (own + base, freedom), process_noise)


def paired(jobs: list[Result], cell: str, baseline: str, device: DeviceKind | None = None) -> Ratio:
    """Speed ratio from interleaved re-timing jobs. With `device`, the interval includes per-process variation."""
    means, variances, freedoms = zip(*(_log_ratio(job, cell, baseline) for job in jobs), strict=True)
    count = len(jobs)
    mean = fmean(means)
    expected = 2 * PROCESS_STD[device] ** 2 if device else 0
    process_freedom = PRIOR_WEIGHT + count - 1
    process_variance = (PRIOR_WEIGHT * expected + sum((each - mean) ** 2 for each in means)) / process_freedom
    return _ratio(mean, (sum(variances) / count**2, sum(freedoms)), (process_variance / count, process_freedom))


def order(cell_ids: list[str], round_index: int) -> list[str]:
    """The order of the cells in a round. Reversing every other round cancels a steady drift."""
    return cell_ids[:: -1 if round_index % 2 else 1]


def settled(job: Result, device: DeviceKind, out_of_time: bool = False) -> bool:
    """Whether a re-timing job can stop: each cell is clearly slower than the fastest, or precisely measured."""
    done = min(map(len, job.rounds.values()))
    if done < MIN_ROUNDS or done % 2:
        return False
    fastest = min(job.rounds, key=lambda cell: sum(job.rounds[cell]))
    ratios = [paired([job], fastest, other) for other in job.rounds]
    known = all(each.high / each.value < 1 + PRECISE_MARGIN[device] or each.low > 1 + DECISIVE_LEAD for each in ratios)
    return known or out_of_time or done >= MAX_ROUNDS


def _ratio(logarithm: float, *noises: tuple[float, float]) -> Ratio:
    """Build a ratio and its interval from its logarithm. Each noise is a variance and its degrees of freedom."""
    from scipy.special import stdtrit  # Student's t quantile; every cell's worker imports this module

    tail = (1 + CONFIDENCE) / 2
    margin = math.sqrt(sum(stdtrit(freedom, tail) ** 2 * variance for variance, freedom in noises))
    return Ratio(math.exp(logarithm), math.exp(logarithm - margin), math.exp(logarithm + margin))


def _log_ratio(job: Result, cell: str, baseline: str) -> tuple[float, float, int]:
    """The log of a speed ratio within one re-timing job, with its variance and degrees of freedom.

    The ratio may really differ between steps, so once each step has run twice, noise is measured around its own mean.
    """
    leads = [math.log(theirs / own) for own, theirs in zip(job.rounds[cell], job.rounds[baseline], strict=True)]
    cycle = job.cycle if len(leads) >= 2 * job.cycle else 1
    by_step = [leads[start::cycle] for start in range(cycle)]
    means = list(map(fmean, by_step))
    freedom = len(leads) - cycle
    scatter = sum((lead - means[index % cycle]) ** 2 for index, lead in enumerate(leads)) / freedom
    return fmean(means), scatter * sum(1 / len(step) for step in by_step) / cycle**2, freedom


def _variance(speed: Speed) -> tuple[float, int]:
    """Variance of the mean log time, and its degrees of freedom. Steps differ in size, so each has its own mean."""
    times = np.log(speed.passes_s)
    passes, steps = times.shape
    by_step = float(times.var(axis=0, ddof=1).mean()) / times.size
    # A busy machine slows whole passes at once, and then the steps are not independent.
    by_pass = float(times.mean(axis=1).var(ddof=1)) / passes
    return max(by_step, by_pass), (passes - 1) * steps

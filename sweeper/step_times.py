"""Comparing setups on steps of different sizes, since a real run takes no step twice."""

import math
from dataclasses import dataclass

import numpy as np

from sweeper.records.trainings import Trial

# A step's time grows with a power of its tokens: 0 if the host sets the pace, and 1 if the device does.
USUAL_POWER = 0.7
POWER_WEIGHT = 0.05  # of that guess, against the steps' own variance in log size, summed
USUAL_NOISE, NOISE_WEIGHT = 0.05, 2  # the standard deviation of log time, and as how many steps that guess counts
OUTLIER = 1.5  # times the median. Such a step has met something that happens once.


@dataclass(frozen=True)
class StepTime:
    seconds: float
    error: float  # the standard error of its logarithm


def at_size(trial: Trial, tokens: float) -> list[float]:
    """The time that each of the trial's steps would have taken with this many tokens."""
    if not trial.seconds:
        return [trial.first_s * tokens / max(1, trial.first_tokens)]
    sizes = np.log(np.maximum(trial.tokens, 1) / tokens)
    times = np.log(trial.seconds)
    guessed = times - USUAL_POWER * sizes
    usual = guessed <= np.sort(guessed)[(len(guessed) - 1) // 2] + math.log(OUTLIER)
    sizes = sizes[usual]
    times = times[usual]
    spread = sizes - sizes.mean()
    power = (spread @ times + POWER_WEIGHT * USUAL_POWER) / (spread @ spread + POWER_WEIGHT)
    return np.exp(times - np.clip(power, 0, 1) * sizes).tolist()


def as_passes(trial: Trial, tokens: float) -> list[list[float]]:
    """Those times as a cell's passes of one step each, of which a variance needs two."""
    seconds = at_size(trial, tokens)
    return [[each] for each in (2 * seconds if len(seconds) == 1 else seconds)]


def step_time(trial: Trial, tokens: float) -> StepTime:
    """The trial's time for a step of this many tokens."""
    seconds = at_size(trial, tokens)
    logs = np.log(seconds)
    variance = (len(logs) * logs.var() + NOISE_WEIGHT * USUAL_NOISE**2) / (len(logs) - 1 + NOISE_WEIGHT)
    # Where its steps were larger or smaller than that, an error in the power counts too.
    sizes = np.log(np.maximum(trial.tokens or [trial.first_tokens], 1) / tokens)
    leverage = sizes.mean() ** 2 / (len(sizes) * sizes.var() + POWER_WEIGHT)
    return StepTime(float(np.mean(seconds)), math.sqrt(variance * (1 / len(logs) + leverage)))

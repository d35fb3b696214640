"""Timing whole optimizer steps."""

import time
from collections.abc import Callable

import torch

from sweeper.measure.training import Training
from sweeper.records.config import Timing
from sweeper.records.examples import Example
from sweeper.records.results import Speed


def time_steps(
    training: Training, steps: list[list[Example]], timing: Timing, announce: Callable[[str], object]
) -> Speed:
    """The warm-up is a pass over the very same steps: each new shape can set off compilation or tuning."""
    step_tokens = [sum(map(len, step)) for step in steps]
    computed = sum(training.recipe.tokens(batch) for step in steps for batch in training.recipe.split(step))
    announce("warming up")
    speed = Speed(step_tokens, time_pass(training, steps), [], padding=1 - sum(step_tokens) / computed)
    while len(speed.passes_s) < timing.passes or speed.timed_s < timing.seconds:
        announce(f"timing pass {len(speed.passes_s) + 1}")
        speed.passes_s.append(time_pass(training, steps))
    return speed


def time_pass(training: Training, steps: list[list[Example]]) -> list[float]:
    seconds = []
    for step in steps:
        start = _clock(training.recipe.device)
        training.step(step)
        seconds.append(_clock(training.recipe.device) - start)
    return seconds


def _clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()

"""Timing whole optimizer steps, and watching that they train."""

import math
import time
from collections.abc import Callable
from itertools import takewhile
from typing import Any

import torch

from sweeper.config.settings import Timing
from sweeper.records.results import Speed
from sweeper.worker.crowding import Crowding
from sweeper.worker.training import Training, Vitals


class Stopwatch:
    def __init__(self, training: Training) -> None:
        self.training = training
        self.vitals: list[Vitals] = []
        self.warm_up = 0  # how many of the steps so far it took
        self.late_graphs = 0  # compiled after it

    def measure(
        self, steps: list[list[Any]], timing: Timing, announce: Callable[[str], object], give_up_s: float | None = None
    ) -> Speed:
        """The warm-up is a pass over the very same steps: each new shape can set off compilation or tuning."""
        recipe = self.training.recipe
        announce("warming up")
        first_pass = self.time(steps[:1])
        if hopeless := bool(give_up_s and first_pass[0] > give_up_s and self._again(steps[0]) > give_up_s):
            steps = steps[:1]
        first_pass += self.time(steps[1:])
        self.warm_up, graphs = len(self.vitals), recipe.compiler.graphs if recipe.compiler else 0

        step_tokens = [sum(map(len, step)) for step in steps]
        computed = sum(recipe.tokens(batch) for step in steps for batch in self.training.split(step))
        padding = 1 - sum(step_tokens) / sum(self.training.gather(computed))
        speed = Speed(step_tokens, first_pass, [], padding, stopped_early=hopeless)
        crowding = Crowding()
        while len(speed.passes_s) < timing.passes or (speed.timed_s < timing.seconds and not hopeless):
            announce(f"timing pass {len(speed.passes_s) + 1}")
            speed.passes_s.append(self.time(steps))
        speed.crowded = any(self.training.gather(crowding.seen()))
        self.late_graphs = recipe.compiler.graphs - graphs if recipe.compiler else 0
        losses = (vitals.loss.item() for vitals in self.vitals[: len(steps) * (1 if hopeless else 1 + timing.passes)])
        speed.losses = list(takewhile(math.isfinite, losses))
        return speed

    def time(self, steps: list[list[Any]]) -> list[float]:
        seconds = []
        for step in steps:
            start = self._clock()
            self.vitals.append(self.training.step(step))
            seconds.append(self._clock() - start)
        # Several processes wait for the slowest, and must all come to the same decisions.
        return [max(each) for each in zip(*self.training.gather(seconds), strict=True)]

    def fault(self) -> str | None:
        scaled = self.training.scaler.is_enabled()
        for index, vitals in enumerate(self.vitals):
            if not vitals.loss.isfinite():
                return f"the loss is NaN or inf in timed step {index + 1}"
            if not vitals.grad_norm.isfinite() and not scaled:
                return f"the gradient's norm is NaN or inf in timed step {index + 1}"
            if not vitals.grad_norm.isfinite() and index >= self.warm_up:
                return f"fp16 overflowed and skipped timed step {index + 1}, after its loss scale had settled"
        return None

    def _again(self, step: list[Any]) -> float:
        """Left out of the vitals, which are compared step by step with the baseline's."""
        (seconds,) = self.time([step])
        self.vitals.pop()
        return seconds

    def _clock(self) -> float:
        if self.training.recipe.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

"""Timing whole optimizer steps, in a cell or in its turn of a re-timing job, and watching that they train."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch

from sweeper.cell.loop import Loop, StepMetrics
from sweeper.config import Timing
from sweeper.kernels.allocator import empty_cache
from sweeper.kernels.shards import local
from sweeper.options.compile import graph_count
from sweeper.records import Result, Speed

FRESH_STEPS = 2
NOTICEABLE = 1.05
CONTENDED = 0.2  # of the time; three busy threads on two cores each wait for a third of it


def clock(device: torch.device) -> float:
    """The time at which the device has done all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


class Stopwatch:
    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.metrics: list[StepMetrics] = []
        self.warm_up = 0  # the number of warm-up steps
        self.late_graphs = 0  # compiled after the warm-up

    def measure(
        self, steps: list[list[Any]], timing: Timing, announce: Callable[[str], object], give_up_s: float | None = None
    ) -> Speed:
        """Time whole passes over the steps, after one to warm up: each new shape can set off compilation or tuning."""
        announce("warming up")
        first_pass = self.time(steps[:1])
        too_slow = bool(give_up_s and first_pass[0] > give_up_s and self._again(steps[0]) > give_up_s)
        if too_slow:
            steps = steps[:1]
        first_pass += self.time(steps[1:])
        self.warm_up, graphs = len(self.metrics), graph_count()

        step_tokens = [sum(map(len, step)) for step in steps]
        computed = sum(map(self.loop.computed_tokens, steps))
        padding = max(0, 1 - sum(step_tokens) / sum(self.loop.gather(computed)))
        speed = Speed(step_tokens, first_pass, [], padding, stopped_early=too_slow)
        contention = CpuContention()
        while len(speed.passes_s) < timing.passes or (speed.timed_s < timing.seconds and not too_slow):
            announce(f"timing pass {len(speed.passes_s) + 1}")
            speed.passes_s.append(self.time(steps))
        speed.crowded = any(self.loop.gather(contention.seen()))
        self.late_graphs = graph_count() - graphs
        losses = (each.loss.item() for each in self.metrics[: len(steps) * (1 if too_slow else 1 + timing.passes)])
        speed.losses = list(takewhile(math.isfinite, losses))
        if not too_slow:
            announce("timing fresh batches")
            speed.new_shapes_s = self._cost_of_new_shapes()
        speed.generation_s_per_token = self.loop.generation_s_per_token()
        return speed

    def time(self, steps: list[list[Any]]) -> list[float]:
        seconds = []
        for step in steps:
            start = clock(self.loop.applied.device)
            self.metrics.append(self.loop.step(step))
            seconds.append(clock(self.loop.applied.device) - start)
        # Several processes wait for the slowest, and must all come to the same decisions.
        return [max(each) for each in zip(*self.loop.gather(seconds), strict=True)]

    def fault(self) -> str | None:
        scaled = self.loop.scaler.is_enabled()
        for index, metrics in enumerate(self.metrics):
            if not metrics.loss.isfinite():
                return f"the loss is NaN or inf in timed step {index + 1}"
            if not metrics.grad_norm.isfinite() and not scaled:
                return f"the gradient's norm is NaN or inf in timed step {index + 1}"
            if not metrics.grad_norm.isfinite() and index >= self.warm_up:
                return f"fp16 overflowed and skipped timed step {index + 1}, after its loss scale had settled"
        return None

    def _cost_of_new_shapes(self) -> float:
        """Repeated steps hide what libraries do once for each shape. So fresh ones are timed, and then timed again.

        The least difference counts, so that neither noise nor a one-off does. Graphs are captured for few shapes.
        """
        setup = self.loop.applied.setup
        steps, factor = self.loop.fresh_steps(0 if setup.graphs.active else FRESH_STEPS)
        costs = []
        for step in steps:
            first = self._again(step)
            second = self._again(step)
            if first < NOTICEABLE * second:
                return 0
            costs.append(first - second)
        return factor * min(costs) if len(costs) > 1 else 0

    def _again(self, step: list[Any]) -> float:
        """Time a step once more. It is left out of the metrics, which are compared step by step with the baseline's."""
        (seconds,) = self.time([step])
        self.metrics.pop()
        return seconds


class CpuContention:
    """Whether other work has taken this process's cores. torch's threads wait for each other, so it can cost 8x."""

    def __init__(self) -> None:
        self._start = time.monotonic()
        self._before = _waited_s()

    def seen(self) -> bool:
        waits = [seconds - self._before.get(thread, 0) for thread, seconds in _waited_s().items()]
        return max(waits, default=0) > CONTENDED * (time.monotonic() - self._start)


def _waited_s() -> dict[str, float]:
    """How long each thread has been ready to run, and had no core. Empty if the kernel does not count that."""
    waits = {}
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(FileNotFoundError, ProcessLookupError):  # the thread has just ended
            waits[path.parent.name] = int(path.read_text().split()[1]) / 1e9
    return waits


class RetimedCell:
    """One process of one cell in a re-timing job."""

    def __init__(self, make_loop: Callable[[], Loop], steps: list[list[Any]], offload: bool) -> None:
        """With `offload`, it waits for its turns in the host's memory."""
        self.make_loop = make_loop
        self.steps = steps
        self.offload = offload
        self.on_host = False

    @cached_property
    def stopwatch(self) -> Stopwatch:
        """Built in the first turn, so that no two cells fill the device at once."""
        stopwatch = Stopwatch(self.make_loop())
        stopwatch.time(self.steps)
        return stopwatch

    @cached_property
    def host_copies(self) -> list[tuple[torch.UntypedStorage, torch.UntypedStorage]]:
        """Each storage with a pinned host buffer, which is kept: fresh pages would take seconds per turn."""
        loop = self.stopwatch.loop
        allocate = partial(torch.empty, dtype=torch.uint8, pin_memory=loop.applied.device.type == "cuda")
        return [(storage, allocate(storage.nbytes()).untyped_storage()) for storage in _storages(loop)]

    def take_turn(self, indices: range) -> Result:
        stopwatch = self.stopwatch
        steps = [self.steps[index % len(self.steps)] for index in indices]
        if self.on_host:
            for storage, host_copy in self.host_copies:
                storage.resize_(host_copy.nbytes())
                storage.copy_(host_copy)
        applied = stopwatch.loop.applied
        if applied.device.type == "cuda":  # refills the allocator's cache, and captures the graphs that were released
            stopwatch.time(steps[: len(self.steps) if self.on_host and applied.replays else 1])
        seconds = sum(stopwatch.time(steps))
        if self.offload:
            for change in applied.changes.values():
                change.release()
        # The tensors stay and their storage goes: DDP would lose its hooks on a weight that changed device.
        if self.offload:
            for storage, host_copy in self.host_copies:
                host_copy.copy_(storage)
                storage.resize_(0)
        self.on_host = self.offload
        empty_cache()
        return Result("ok", total_s=seconds)


def _storages(loop: Loop) -> list[torch.UntypedStorage]:
    """The storages of the weights and the optimizers' moments. ZeRO keeps those in an inner optimizer."""
    states = (state for each in loop.optimizers for state in getattr(each, "optim", each).state.values())
    moments = [value for state in states for value in state.values() if getattr(value, "ndim", 0)]
    held = map(local, (*loop.all_weights(), *moments))
    storages = (tensor.untyped_storage() for tensor in held if tensor.device.type == loop.applied.device.type)
    # A paged optimizer's moments cannot be resized, and CUDA moves them by itself.
    return list({storage.data_ptr(): storage for storage in storages if storage.resizable()}.values())

"""Timing a trainer's real steps, and reading their memory without resetting the peak that the script may read."""

import time
from typing import Any

import torch

from sweeper.shadow.room import held_bytes


class Meter:
    """A step lasts from the fetching of its batches to the end of its update, without logs, evaluation or saving."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._began = 0.0
        self._peak_before = 0
        self._most_held = 0

    def start(self) -> None:
        self._began = self._now()
        self._peak_before = self._peak()
        self._most_held = 0

    def backward(self, own: Any, *args: Any, **kwargs: Any) -> Any:
        """Memory is near its peak as a backward pass begins."""
        self._most_held = max(self._most_held, held_bytes(self.device))
        return own(*args, **kwargs)

    def stop(self) -> tuple[float, int]:
        """Returns the step's seconds and its peak in bytes, which is exact if it is the process's highest yet."""
        seconds = self._now() - self._began
        return seconds, self._peak() if self._peak() > self._peak_before else self._most_held

    def _peak(self) -> int:
        return torch.cuda.max_memory_allocated(self.device) if self.device.type == "cuda" else 0

    def _now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

"""Timing a trainer's real steps, and reading their memory without resetting the peak that the script may read."""

from typing import Any

import torch

from sweeper.cell.timing import clock
from sweeper.shadow.room import held_bytes


class Meter:
    """A step lasts from the fetching of its batches to the end of its update, without logs, evaluation or saving."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._began = 0.0
        self._peak_before = 0
        self._most_held = 0

    def start(self) -> None:
        self._began = clock(self.device)
        self._peak_before = self._peak()
        self._most_held = 0

    def backward(self, own: Any, *args: Any, **kwargs: Any) -> Any:
        """Memory is near its peak as a backward pass begins."""
        self._most_held = max(self._most_held, held_bytes(self.device))
        return own(*args, **kwargs)

    def stop(self) -> float:
        """Returns the step's seconds."""
        return clock(self.device) - self._began

    def peak_bytes(self, pooled: int, has_captured: bool) -> int:
        """The step's peak, which is exact if it is the process's highest yet.

        `pooled` are the bytes that CUDA graphs keep. torch counts them during a capture, and not during a replay.
        """
        sampled = self._most_held + pooled
        if self._peak() <= self._peak_before:
            return sampled
        return max(self._peak(), sampled) if has_captured else self._peak() + pooled

    def _peak(self) -> int:
        return torch.cuda.max_memory_allocated(self.device) if self.device.type == "cuda" else 0

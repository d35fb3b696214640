"""What each benchmark's script has in common: a clock, and the way to hand its figures to the table."""

import json
import os
import time
from pathlib import Path

import torch


def now() -> float:
    """The time at which the GPU has done all that it was given."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def report(rate: float | None, peak_gb: float | None = None) -> None:
    """Without `peak_gb`, the peak is torch's own for the process."""
    if peak_gb is None and torch.cuda.is_initialized():
        peak_gb = torch.cuda.max_memory_allocated() / 1e9
    figures = json.dumps({"rate": rate, "peak_gb": peak_gb})
    print(figures, flush=True)
    if "BENCHMARK_FIGURES" in os.environ:
        Path(os.environ["BENCHMARK_FIGURES"]).write_text(figures)

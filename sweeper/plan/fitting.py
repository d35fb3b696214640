"""Predicting memory. A cell's peak is close to linear in the tokens whose activations it keeps."""

from dataclasses import replace

from sweeper.records.config import Budget, Checkpointing, CheckpointMode, Dtype, Setup
from sweeper.records.manifest import Cell, Prepared
from sweeper.records.report import CellReport

BUSY_TOKENS = 8192  # a micro-batch of this size keeps any GPU busy
# Until it is measured: the values that a layer keeps for each token, in units of the hidden size.
# A Qwen3 layer with LoRA keeps 34 in plain transformers, and 20 with Liger's kernels.
KEPT_WIDTHS = 34


def too_large(row: CellReport, limit_gb: float | None) -> bool:
    return row.status == "oom" or bool(limit_gb and (row.peak_memory_gb or 0) > limit_gb)


def largest_fitting(
    sizes: list[int], leader: Cell, seen: list[tuple[Cell, CellReport]], prepared: Prepared, limit_gb: float | None
) -> int | None:
    """Of these numbers of tokens, the most that the leader's kernels could keep, and that a step has a use for."""
    step_tokens = prepared.workload.step_tokens or 0
    useful = [size for size in sizes if size < step_tokens] + [size for size in sizes if size >= step_tokens][:1]
    kin = [(_kept(cell.choice.setup), row) for cell, row in seen if _kernels(cell) == _kernels(leader)]
    peaks = {kept: row.peak_memory_gb for kept, row in kin if row.peak_memory_gb}
    ceiling = min((kept for kept, row in kin if kept and too_large(row, limit_gb)), default=float("inf"))
    if not peaks or not limit_gb:
        return None

    # A fully checkpointed cell holds more than a line through the others would say, so alone it errs on the safe side.
    *fewer, most = sorted(peaks)
    if fewer:
        gb_a_token = (peaks[most] - peaks[fewer[-1]]) / (most - fewer[-1])
    else:
        bytes_a_value = 4 if leader.choice.setup.precision.dtype is Dtype.fp32 else 2
        gb_a_token = KEPT_WIDTHS * prepared.model.hidden * prepared.model.layers * bytes_a_value / 1e9
    fitting = [size for size in useful if size < ceiling and peaks[most] + gb_a_token * (size - most) <= limit_gb]
    # Where the guess leaves no room, the smallest size is what can correct it.
    return max(fitting, default=None if fewer or useful[0] >= ceiling else useful[0])


def _kept(setup: Setup) -> int:
    return 0 if setup.checkpointing.mode is CheckpointMode.full else setup.threshold_tokens


def _kernels(cell: Cell) -> Setup:
    """All of its setup that decides what a token costs. Every attention but eager's costs about the same."""
    return replace(cell.choice.setup, checkpointing=Checkpointing(), budget=Budget(), attention=None)  # type: ignore[arg-type]

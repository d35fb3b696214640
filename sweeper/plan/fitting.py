"""Predicting memory. A cell's peak is close to linear in the tokens whose activations it keeps."""

import math
from dataclasses import replace

from sweeper.config import KEPT_WIDTHS, AdapterKind
from sweeper.judge.results import StudyResults
from sweeper.options.attention import Attention
from sweeper.options.budget import Budget
from sweeper.options.checkpointing import Checkpointing, CheckpointMode
from sweeper.options.precision import Dtype
from sweeper.options.setup import Setup
from sweeper.records import Cell, CellReport, Prepared, files

BUSY_TOKENS = 8192  # a micro-batch of this size keeps any GPU busy
SAFE_SHARE = 0.95  # of the limit, for a prediction that no measurement has corrected


def largest_step(prepared: Prepared) -> int:
    """The most tokens that a timed step can have, since it ends at the nearest boundary between examples."""
    longest = prepared.lengths.longest
    return max(longest, (prepared.workload.step_tokens or 0) + longest // 2)


def execution(setup: Setup, prepared: Prepared) -> str:
    """The same for setups that would run this workload's steps alike, which are therefore one cell."""
    script = prepared.script
    longest = prepared.lengths.longest
    if script:
        longest = script.largest_batch_tokens if script.own_step else longest
        step_tokens = longest if script.keeps_its_batches else script.accumulation * script.largest_batch_tokens
    elif setup.packed:
        step_tokens = largest_step(prepared)
    else:
        step_tokens = max(prepared.padded_step or setup.budget_tokens, largest_step(prepared))
    as_run = {group: option.as_run(setup, step_tokens, longest) for group, option in sorted(setup.options.items())}
    if script and script.frozen_fp32_gb and setup.precision.dtype is not Dtype.fp32:  # so there are weights to copy
        as_run["precision"] = setup.precision
    return files.digest(list(as_run), files.value_digest(*as_run.values()))


def whole_step_tokens(sizes: list[int], cell: Cell, results: StudyResults, limit_gb: float | None) -> int | None:
    """The first of these token counts that holds a whole step, if this checkpointed cell has room to keep as many."""
    size = next((size for size in sizes if size >= largest_step(results.study.prepared)), 0)
    memory = results.result(cell).memory
    more_gb = size * _guess_gb_per_token(cell, results)
    if _kept(cell.choice.setup) or not (memory and more_gb and limit_gb):
        return None
    return size if memory.allocated_gb + more_gb <= limit_gb else None


def busy_tokens_when_fused(sizes: list[int], cell: Cell, results: StudyResults, limit_gb: float | None) -> int | None:
    """The most of these token counts that our fused LoRA layers should have room to keep, if that keeps a GPU busy."""
    prepared = results.study.prepared
    memory = results.result(cell).memory
    is_lora = prepared.workload.adapter.kind is not AdapterKind.full
    if _kept(cell.choice.setup) or not (is_lora and memory and memory.resting_gb and limit_gb):
        return None
    gb_per_token = 2 * prepared.model.kept_values("ours") / 1e9
    room_gb = SAFE_SHARE * limit_gb - memory.resting_gb
    useful = _useful(sizes, largest_step(prepared))
    return max((size for size in useful if size >= BUSY_TOKENS and size * gb_per_token <= room_gb), default=None)


def largest_fitting(
    sizes: list[int], leader: Cell, seen: list[tuple[Cell, CellReport]], results: StudyResults, limit_gb: float | None
) -> int | None:
    """The largest of these token counts whose activations should fit with the leader's kernels, and that is useful.

    None if there is nothing to learn: none fits, or the leader keeps as many already.
    """
    floor_gb = min((row.peak_memory_gb for _, row in seen if row.peak_memory_gb), default=None)
    if not (floor_gb and limit_gb):
        return None
    similar = [(cell.choice.setup, row) for cell, row in seen if _kernels(cell) == _kernels(leader)]
    peaks = {_kept(s): row.peak_memory_gb for s, row in similar if row.peak_memory_gb and _kept(s) == s.budget_tokens}
    ceiling = min((_kept(s) for s, row in similar if _kept(s) and row.exceeds(limit_gb)), default=math.inf)
    useful = _useful(sizes, largest_step(results.study.prepared))

    guess = _guess_gb_per_token(leader, results)
    fitting = [size for size in useful if _predict_gb(size, peaks, floor_gb, guess) <= limit_gb]
    if not peaks:  # a mere guess is corrected from the most that other kernels kept, or else from the smallest size
        kept = [_kept(cell.choice.setup) for cell, row in seen if row.peak_memory_gb and not row.exceeds(limit_gb)]
        fitting += [size for size in useful if size <= max([useful[0], *kept])]
    largest = max((size for size in fitting if size < ceiling), default=None)
    kept_now = _kept(leader.choice.setup)
    has_them = largest and kept_now in peaks and largest <= kept_now and peaks[kept_now] <= limit_gb
    return None if has_them or (largest in peaks and largest == kept_now) else largest


def _useful(sizes: list[int], step_tokens: int) -> list[int]:
    """Nothing is gained past the first size that holds a whole step."""
    return [size for size in sizes if size < step_tokens] + [size for size in sizes if size >= step_tokens][:1]


def _predict_gb(tokens: int, peaks: dict[int, float], floor_gb: float, guess_gb_per_token: float) -> float:
    """Extrapolate from the two largest of `peaks`, which are keyed by tokens kept; with fewer, from the floor."""
    *fewer, most = sorted(peaks) or [0]
    if fewer:
        gb_per_token = (peaks[most] - peaks[fewer[-1]]) / (most - fewer[-1])
    elif most:  # the floor is a checkpointed cell's, and so too high: a slope from it is too low
        gb_per_token = max((peaks[most] - floor_gb) / most, guess_gb_per_token / 3)
    else:
        gb_per_token = guess_gb_per_token
    return peaks.get(most, floor_gb) + gb_per_token * (tokens - most)


def _guess_gb_per_token(cell: Cell, results: StudyResults) -> float:
    """The memory that a token keeps, as the cell counted it, or else as plain transformers would keep."""
    memory = results.result(cell).memory
    if memory and memory.kept_gb_per_token:
        return memory.kept_gb_per_token
    model = results.study.prepared.model
    bytes_per_value = 4 if cell.choice.setup.precision.dtype is Dtype.fp32 else 2
    return KEPT_WIDTHS * model.hidden * model.layers * bytes_per_value / 1e9


def _kept(setup: Setup) -> int:
    return 0 if setup.checkpointing.mode is CheckpointMode.full else setup.threshold_tokens


def _kernels(cell: Cell) -> Setup:
    """The part of its setup that decides a token's memory. Every attention but eager's costs about the same."""
    return replace(cell.choice.setup, checkpointing=Checkpointing(), budget=Budget(), attention=Attention())

"""Cross entropy that writes its gradient over the logits, and a trainer's token metrics in one pass over them.

Their plain forms are `plain` and `token_metrics` in `kernels.cross_entropy`.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = {"BLOCK": 2048, "num_warps": 4}


def per_token(logits: Tensor, targets: Tensor) -> Tensor:
    """Each row's loss. Nothing else may need the logits in the backward pass; autograd raises if something does."""
    return _CrossEntropy.apply(logits.contiguous(), targets)


def token_metrics(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    entropy, correct = logits.new_empty(2, len(logits), dtype=torch.float32)
    _metrics[(len(logits),)](logits.contiguous(), targets, entropy, correct, logits.shape[1], **TILE)
    return entropy, correct


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        log_sums = logits.new_empty(len(logits), dtype=torch.float32)
        _log_sums[(len(logits),)](logits, log_sums, logits.shape[1], **TILE)
        ctx.save_for_backward(logits, targets, log_sums)
        return log_sums - logits.gather(1, targets[:, None])[:, 0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        logits, targets, log_sums = ctx.saved_tensors
        grid = len(logits), triton.cdiv(logits.shape[1], TILE["BLOCK"])
        _to_logits[grid](logits, targets, log_sums, upstream.contiguous(), logits.shape[1], **TILE)
        torch.autograd.graph.increment_version(logits)
        return logits.detach(), None


@triton.jit
def _log_sums(logits, log_sums, width, BLOCK: tl.constexpr):
    logits += tl.program_id(0).to(tl.int64) * width
    largest, total = float("-inf"), 0.0
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(logits + columns, columns < width, float("-inf")).to(tl.float32)
        new_largest = tl.maximum(largest, tl.max(values))
        total = total * tl.exp(largest - new_largest) + tl.sum(tl.exp(values - new_largest))
        largest = new_largest
    tl.store(log_sums + tl.program_id(0), largest + tl.log(total))


@triton.jit(do_not_specialize_on_alignment=["targets", "upstream"])
def _to_logits(logits, targets, log_sums, upstream, width, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places, inside = logits + row.to(tl.int64) * width + columns, columns < width
    probabilities = tl.exp(tl.load(places, inside, 0.0).to(tl.float32) - tl.load(log_sums + row))
    gradient = tl.where(columns == tl.load(targets + row), probabilities - 1, probabilities)
    tl.store(places, gradient * tl.load(upstream + row), inside)


@triton.jit(do_not_specialize_on_alignment=["targets", "correct"])
def _metrics(logits, targets, entropy, correct, width, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    logits += row.to(tl.int64) * width
    target = tl.load(targets + row)
    own = tl.load(logits + target).to(tl.float32)
    largest, total, weighted, ahead = float("-inf"), 0.0, 0.0, 0
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(logits + columns, columns < width, 0.0).to(tl.float32)
        values = tl.where(columns < width, values, -1e30)  # in fp16 that would be infinite, and times zero, NaN
        new_largest = tl.maximum(largest, tl.max(values))
        rescale, weights = tl.exp(largest - new_largest), tl.exp(values - new_largest)
        total = total * rescale + tl.sum(weights)
        weighted = weighted * rescale + tl.sum(weights * values)
        ahead += tl.sum(((values > own) | ((values == own) & (columns < target))).to(tl.int32))  # as argmax breaks ties
        largest = new_largest
    tl.store(entropy + row, largest + tl.log(total) - weighted / total)
    tl.store(correct + row, tl.where(ahead == 0, 1.0, 0.0))

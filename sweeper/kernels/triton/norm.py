"""RMSNorm, together with the residual stream's additions on either side of it."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

SPAN = 16  # rows that one program sums a trainable weight's gradient over


class Norm(NamedTuple):
    """An RMSNorm's numbers."""

    eps: float
    offset: float = 0.0  # is added to the weight, as Gemma adds one
    dtype: torch.dtype | None = None  # of the output; None: that in which a matmul reads it


def plain(residual: Tensor, branch: Tensor | None, weight: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """The stream with `branch` added to it, and its norm."""
    stream = residual if branch is None else residual + branch
    return stream, F.rms_norm(stream, weight.shape, weight + norm.offset, norm.eps)


class Fused(torch.autograd.Function):
    """The stream is an output even without a branch, so that its gradient is added inside the backward kernel."""

    @staticmethod
    def forward(ctx: Any, residual: Tensor, branch: Tensor | None, weight: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        stream = residual = residual.contiguous()
        if branch is not None:
            branch, stream = branch.contiguous(), torch.empty_like(residual, dtype=torch.result_type(residual, branch))
        device, dtype = stream.device.type, torch.result_type(stream, weight)
        if torch.is_autocast_enabled(device):  # each matmul that reads it would cast it
            dtype = torch.get_autocast_dtype(device)
        normed = torch.empty_like(stream, dtype=norm.dtype or dtype)
        rows = stream.numel() // len(weight)
        _forward[(rows,)](residual, branch, weight, stream, normed, norm.eps, norm.offset, **_sizes(weight))
        ctx.norm, ctx.has_branch = norm, branch is not None
        ctx.set_materialize_grads(False)
        stream = stream.view_as(stream)
        ctx.save_for_backward(stream, weight)
        return stream, normed

    @staticmethod
    def backward(ctx: Any, to_stream: Tensor | None, to_normed: Tensor | None) -> tuple[Tensor | None, ...]:
        stream, weight = ctx.saved_tensors
        if to_normed is None:
            return to_stream, to_stream if ctx.has_branch else None, None, None
        total = torch.empty_like(stream)
        upstreams = None if to_stream is None else to_stream.contiguous(), to_normed.contiguous()
        height, span = stream.numel() // len(weight), SPAN if (trains := ctx.needs_input_grad[2]) else 1
        parts = weight.new_empty(triton.cdiv(height, span), len(weight), dtype=torch.float32) if trains else None
        _backward[(triton.cdiv(height, span),)](
            stream, weight, *upstreams, total, parts, height, ctx.norm.eps, ctx.norm.offset, span, **_sizes(weight)
        )
        return total, total if ctx.has_branch else None, None if parts is None else parts.sum(0), None


def _sizes(weight: Tensor) -> dict[str, int]:
    block = triton.next_power_of_2(len(weight))
    return {"WIDTH": len(weight), "BLOCK": block, "num_warps": min(16, max(1, block // 512))}


@triton.jit
def _forward(residual, branch, weight, stream, normed, eps, shift, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside, places = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(residual + places, inside, 0.0).to(tl.float32)
    if branch is not None:
        rounded = (x + tl.load(branch + places, inside, 0.0)).to(stream.dtype.element_ty)
        tl.store(stream + places, rounded, inside)
        x = rounded.to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    tl.store(normed + places, x * scale * (tl.load(weight + columns, inside, 0.0).to(tl.float32) + shift), inside)


@triton.jit(do_not_specialize=["height"])
def _backward(
    stream, weight, to_stream, to_normed, total, to_weights, height, eps, shift,
    SPAN: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    columns, span = tl.arange(0, BLOCK), tl.program_id(0).to(tl.int64)
    own_weight = tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32) + shift
    to_weight = tl.zeros((BLOCK,), tl.float32)
    for offset in range(SPAN):
        row = span * SPAN + offset
        inside, places = columns < tl.where(row < height, WIDTH, 0), row * WIDTH + columns
        x = tl.load(stream + places, inside, 0.0).to(tl.float32)
        upstream = tl.load(to_normed + places, inside, 0.0).to(tl.float32)
        passed_by = 0.0
        if to_stream is not None:
            passed_by = tl.load(to_stream + places, inside, 0.0)
        scale = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
        to_weight += tl.where(inside, upstream * x * scale, 0.0)
        upstream *= own_weight
        to_x = scale * (upstream - x * (scale * scale * tl.sum(upstream * x) / WIDTH))
        tl.store(total + places, to_x + passed_by, inside)
    if to_weights is not None:
        tl.store(to_weights + span * WIDTH + columns, to_weight, columns < WIDTH)

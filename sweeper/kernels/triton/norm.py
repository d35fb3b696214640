"""RMSNorm with a frozen weight, together with the residual stream's additions on either side of it."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor


def plain(residual: Tensor, branch: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The stream with `branch` added to it, and its norm."""
    stream = residual if branch is None else residual + branch
    return stream, F.rms_norm(stream, weight.shape, weight, eps)


class Fused(torch.autograd.Function):
    """The stream is an output even without a branch, so that its gradient is added inside the backward kernel."""

    @staticmethod
    def forward(ctx: Any, residual: Tensor, branch: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        stream = residual = residual.contiguous()
        if branch is not None:
            branch, stream = branch.contiguous(), torch.empty_like(residual, dtype=torch.result_type(residual, branch))
        normed = torch.empty_like(stream, dtype=torch.result_type(stream, weight))
        _forward[(stream.numel() // len(weight),)](residual, branch, weight, stream, normed, eps, **_sizes(weight))
        ctx.eps, ctx.has_branch = eps, branch is not None
        stream = stream.view_as(stream)
        ctx.save_for_backward(stream, weight)
        return stream, normed

    @staticmethod
    def backward(ctx: Any, to_stream: Tensor, to_normed: Tensor) -> tuple[Tensor | None, ...]:
        stream, weight = ctx.saved_tensors
        total = torch.empty_like(stream)
        upstreams = to_stream.contiguous(), to_normed.contiguous()
        _backward[(stream.numel() // len(weight),)](stream, weight, *upstreams, total, ctx.eps, **_sizes(weight))
        return total, total if ctx.has_branch else None, None, None


def _sizes(weight: Tensor) -> dict[str, int]:
    block = triton.next_power_of_2(len(weight))
    return {"WIDTH": len(weight), "BLOCK": block, "num_warps": min(16, max(1, block // 512))}


@triton.jit
def _forward(residual, branch, weight, stream, normed, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside, places = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(residual + places, inside, 0.0).to(tl.float32)
    if branch is not None:
        rounded = (x + tl.load(branch + places, inside, 0.0)).to(stream.dtype.element_ty)
        tl.store(stream + places, rounded, inside)
        x = rounded.to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    tl.store(normed + places, x * scale * tl.load(weight + columns, inside, 0.0), inside)


@triton.jit
def _backward(stream, weight, to_stream, to_normed, total, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside, places = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(stream + places, inside, 0.0).to(tl.float32)
    upstream = tl.load(to_normed + places, inside, 0.0).to(tl.float32) * tl.load(weight + columns, inside, 0.0)
    passed_by = tl.load(to_stream + places, inside, 0.0)
    scale = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    to_x = scale * (upstream - x * (scale * scale * tl.sum(upstream * x) / WIDTH))
    tl.store(total + places, to_x + passed_by, inside)

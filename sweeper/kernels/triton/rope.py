"""RoPE on queries or keys, after the RMSNorm of each head that some models have.

`x` is (tokens, heads, head size). `cos` and `sin` are (positions, head size), and repeat if there are more tokens.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from sweeper.kernels.triton.norm import Norm

TILE = {"ROWS": 32, "num_warps": 4}  # the most heads in one program


def plain(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, norm: Norm) -> Tensor:
    x = x if weight is None else F.rms_norm(x, weight.shape, weight + norm.offset, norm.eps)
    cos, sin = (table.repeat(len(x) // len(table), 1)[:, None] for table in (cos, sin))
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, norm: Norm) -> Tensor:
        x, cos, sin = x.contiguous(), cos.contiguous(), sin.contiguous()
        ctx.numbers = norm.eps, norm.offset
        ctx.save_for_backward(None if weight is None else x, cos, sin, weight)
        return _launch(_forward, x, cos, sin, weight, *ctx.numbers)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, cos, sin, weight = ctx.saved_tensors
        programs = len(upstream) * triton.cdiv(upstream.shape[1], TILE["ROWS"])
        parts = weight.new_empty(programs, len(weight), dtype=torch.float32) if ctx.needs_input_grad[3] else None
        to_x = _launch(_backward, upstream.contiguous(), cos, sin, weight, *ctx.numbers, x, parts)
        return to_x, None, None, None if parts is None else parts.sum(0), None


def _launch(kernel: Any, source: Tensor, cos: Tensor, *arguments: Any) -> Tensor:
    (tokens, heads, size), result = source.shape, torch.empty_like(source)
    block = min(TILE["ROWS"], triton.next_power_of_2(heads))
    sizes = {"HEADS": heads, "HALF": size // 2, "ROWS": block, "COLUMNS": triton.next_power_of_2(size // 2)}
    kernel[tokens, triton.cdiv(heads, block)](
        result, len(cos), source, cos, *arguments, **sizes, num_warps=TILE["num_warps"]
    )
    return result


@triton.jit
def _places(HEADS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Where the first halves of this program's heads lie, and which of those places exist."""
    heads, columns = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    return (tl.program_id(0).to(tl.int64) * HEADS + heads) * 2 * HALF + columns, (heads < HEADS) & (columns < HALF)


@triton.jit
def _halves(places, inside, HALF: tl.constexpr):
    return tl.load(places, inside, 0.0).to(tl.float32), tl.load(places + HALF, inside, 0.0).to(tl.float32)


@triton.jit
def _row(table, row, HALF: tl.constexpr, COLUMNS: tl.constexpr):
    columns = tl.arange(0, COLUMNS)[None, :]
    return _halves(table + row * 2 * HALF + columns, columns < HALF, HALF)


@triton.jit(do_not_specialize=["positions"])
def _forward(
    output, positions, x, cos, sin, weight, eps, shift,
    HEADS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    places, inside = _places(HEADS, HALF, ROWS, COLUMNS)
    x1, x2 = _halves(x + places, inside, HALF)
    cos1, cos2 = _row(cos, tl.program_id(0) % positions, HALF, COLUMNS)
    sin1, sin2 = _row(sin, tl.program_id(0) % positions, HALF, COLUMNS)
    if weight is not None:
        weight1, weight2 = _row(weight, 0, HALF, COLUMNS)
        weight1, weight2 = weight1 + shift, weight2 + shift
        scale = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1, keep_dims=True) / (2 * HALF) + eps)
        x1, x2 = x1 * scale * weight1, x2 * scale * weight2
    tl.store(output + places, x1 * cos1 - x2 * sin1, inside)
    tl.store(output + places + HALF, x2 * cos2 + x1 * sin2, inside)


@triton.jit(do_not_specialize=["positions"])
def _backward(
    to_x, positions, upstream, cos, sin, weight, eps, shift, x, to_weights,
    HEADS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    places, inside = _places(HEADS, HALF, ROWS, COLUMNS)
    upstream1, upstream2 = _halves(upstream + places, inside, HALF)
    cos1, cos2 = _row(cos, tl.program_id(0) % positions, HALF, COLUMNS)
    sin1, sin2 = _row(sin, tl.program_id(0) % positions, HALF, COLUMNS)
    to_x1, to_x2 = upstream1 * cos1 + upstream2 * sin2, upstream2 * cos2 - upstream1 * sin1
    if weight is not None:
        x1, x2 = _halves(x + places, inside, HALF)
        weight1, weight2 = _row(weight, 0, HALF, COLUMNS)
        weight1, weight2 = weight1 + shift, weight2 + shift
        scale = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1, keep_dims=True) / (2 * HALF) + eps)
        if to_weights is not None:
            columns = tl.arange(0, COLUMNS)
            own = to_weights + (tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * 2 * HALF
            tl.store(own + columns, tl.sum(tl.where(inside, to_x1 * x1 * scale, 0.0), 0), columns < HALF)
            tl.store(own + columns + HALF, tl.sum(tl.where(inside, to_x2 * x2 * scale, 0.0), 0), columns < HALF)
        to_x1, to_x2 = to_x1 * weight1, to_x2 * weight2
        along = scale * scale * tl.sum(to_x1 * x1 + to_x2 * x2, 1, keep_dims=True) / (2 * HALF)
        to_x1, to_x2 = scale * (to_x1 - x1 * along), scale * (to_x2 - x2 * along)
    tl.store(to_x + places, to_x1, inside)
    tl.store(to_x + places + HALF, to_x2, inside)

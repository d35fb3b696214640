"""SwiGLU experts as two grouped matmuls, with one kernel between them and one on either side.

A token's routing weight is applied before the second matmul, which is linear, so its output need not be kept.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

ALIGNMENT = 8  # grouped matmuls need rows of a multiple of 16 bytes
BLOCK = 1024


class Matrices(NamedTuple):
    """One projection of all experts. `weight` is (experts, out, in), and `a` and `b` are its LoRA, if it has one."""

    weight: Tensor
    a: Tensor | None = None  # (experts, rank, in), with LoRA's scale in it
    b: Tensor | None = None  # (experts, out, rank)


def plain(x: Tensor, chosen: Tensor, shares: Tensor, gate_up: Matrices, down: Matrices) -> Tensor:
    """`chosen` holds each token's experts, and `shares` their routing weights."""
    first, second = (weight if a is None or b is None else weight + b @ a for weight, a, b in (gate_up, down))
    gate, up = torch.einsum("ti,eoi->teo", x, first).chunk(2, -1)
    outputs = torch.einsum("tei,eoi->teo", F.silu(gate) * up, second)
    return (outputs.take_along_dim(chosen[..., None], 1) * shares[..., None]).sum(1)


def fused(x: Tensor, chosen: Tensor, shares: Tensor, gate_up: Matrices, down: Matrices) -> Tensor:
    experts, order = chosen.flatten().int().sort(stable=True)
    every = torch.arange(len(gate_up.weight), device=x.device, dtype=torch.int32)
    ends = torch.searchsorted(experts, every, right=True, out_int32=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device)).view_as(chosen)
    tokens = order // chosen.shape[1]
    rows = _project(_Dispatch.apply(x, tokens, places), gate_up, ends)
    rows = _Swiglu.apply(rows, shares.contiguous(), order)
    return _Combine.apply(_project(rows, down, ends), tokens, places)


def _project(rows: Tensor, matrices: Matrices, ends: Tensor) -> Tensor:
    weight, a, b = matrices
    output = F.grouped_mm(rows, weight.to(rows.dtype).mT, offs=ends)
    if a is None or b is None:
        return output
    missing = -b.shape[2] % ALIGNMENT
    a, b = F.pad(a, (0, 0, 0, missing)).to(rows.dtype), F.pad(b, (0, missing)).to(rows.dtype).contiguous()
    return output + F.grouped_mm(F.grouped_mm(rows, a.mT, offs=ends), b.mT, offs=ends)


class _Dispatch(torch.autograd.Function):
    """Copies each token to its experts' rows. `tokens` is each row's token, and `places` each token's rows."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return _summed(x, tokens[:, None])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return _summed(upstream, *ctx.saved_tensors), None, None


class _Combine(torch.autograd.Function):
    """Sums each token's rows: the transpose of `_Dispatch`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(tokens[:, None])
        return _summed(rows, places)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return _summed(upstream, *ctx.saved_tensors), None, None


class _Swiglu(torch.autograd.Function):
    """SwiGLU of each row's two halves, times its routing weight, which `order` finds among `shares`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, shares: Tensor, order: Tensor) -> Tensor:
        hidden = rows.new_empty(len(rows), rows.shape[1] // 2)
        _swiglu[(len(rows),)](rows, shares, order, hidden, hidden.shape[1], BLOCK)
        ctx.save_for_backward(rows, shares, order)
        return hidden

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        rows, shares, order = ctx.saved_tensors
        gradients = torch.empty_like(rows), torch.empty_like(shares)
        _swiglu_backward[(len(rows),)](rows, shares, order, upstream.contiguous(), *gradients, upstream.shape[1], BLOCK)
        return *gradients, None


def _summed(source: Tensor, indices: Tensor) -> Tensor:
    """`source[indices].sum(1)`."""
    result = source.new_empty(len(indices), width := source.shape[1])
    grid = len(indices), triton.cdiv(width, BLOCK)
    _sum_rows[grid](source.contiguous(), indices, result, width, indices.shape[1], BLOCK)
    return result


@triton.jit
def _sum_rows(source, indices, result, width, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for each in tl.static_range(COUNT):
        total += tl.load(source + tl.load(indices + row * COUNT + each) * width + columns, columns < width, 0.0)
    tl.store(result + row * width + columns, total, columns < width)


@triton.jit
def _swiglu(rows, shares, order, hidden, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    share = tl.load(shares + tl.load(order + row)).to(tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside, places = columns < width, row * 2 * width + columns
        gate = tl.load(rows + places, inside, 0.0).to(tl.float32)
        up = tl.load(rows + places + width, inside, 0.0)
        tl.store(hidden + row * width + columns, gate * tl.sigmoid(gate) * up * share, inside)


@triton.jit
def _swiglu_backward(rows, shares, order, upstream, to_rows, to_shares, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    choice = tl.load(order + row)
    share, to_share = tl.load(shares + choice).to(tl.float32), 0.0
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside, places = columns < width, row * 2 * width + columns
        gate = tl.load(rows + places, inside, 0.0).to(tl.float32)
        up = tl.load(rows + places + width, inside, 0.0)
        to_hidden = tl.load(upstream + row * width + columns, inside, 0.0).to(tl.float32)
        sigmoid = tl.sigmoid(gate)
        activation = gate * sigmoid
        to_share += tl.sum(to_hidden * activation * up)
        tl.store(to_rows + places, to_hidden * share * up * (sigmoid + activation * (1 - sigmoid)), inside)
        tl.store(to_rows + places + width, to_hidden * share * activation, inside)
    tl.store(to_shares + choice, to_share)

"""A gated MLP with LoRA on its three matrices: SwiGLU, or with `gelu`, GeGLU in its tanh form.

The low-rank matmuls at the MLP's width move more memory than the gating. So they run inside its kernels, on tiles
that are in registers anyway. `tensors` are as in `kernels.lora`, for gate, up and down, without biases.
"""

import math
from functools import partial
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from sweeper.kernels import frozen, lora, noise
from sweeper.kernels.checks import relative_error
from sweeper.kernels.frozen import dense
from sweeper.kernels.triton.dropout import HashedProjection, dropped, ranks_of
from sweeper.kernels.triton.tiles import dot, lacks_tensor_cores, load, rank_block, store

LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))  # GELU's polynomial, doubled to make its tanh a sigmoid
CUBIC = tl.constexpr(0.044715 * LINEAR.value)
LARGEST_RANK = 64  # whose gradients still fit in registers
# One program covers SPAN columns in the forward pass, and SPAN rows in the backward pass.
FORWARD_TILE = {"ROWS": 32, "COLUMNS": 64, "SPAN": 512, "STAGES": 3, "num_warps": 2}
BACKWARD_TILE = {"ROWS": 16, "COLUMNS": 64, "SPAN": 512, "STAGES": 3, "num_warps": 4}
# Without tensor cores a tile's operands take many more registers. In 16 bits, these fit up to this rank.
MIDDLE_RANK = 32
MIDDLE_FORWARD_TILE = {"ROWS": 16, "COLUMNS": 32, "SPAN": 512, "STAGES": 1, "num_warps": 2}
MIDDLE_BACKWARD_TILE = {"ROWS": 16, "COLUMNS": 64, "SPAN": 256, "STAGES": 1, "num_warps": 4}
SMALL_TILE = {"ROWS": 16, "COLUMNS": 32, "SPAN": 512, "STAGES": 1, "num_warps": 4}


def plain(x: Tensor, projection: HashedProjection, *tensors: Tensor, gelu: bool = False) -> Tensor:
    gate, up = lora.plain(x, projection, *tensors[:8])
    activation = F.gelu(gate, approximate="tanh") if gelu else F.silu(gate)
    return lora.plain(activation * up, projection, *tensors[8:])[0]


def fused(x: Tensor, projection: HashedProjection, *tensors: Tensor, gelu: bool = False) -> Tensor:
    """The frozen down matrix comes after the last saved tensor, where checkpointing stops recomputing a layer."""
    output, hidden = _AllButDown.apply(x, projection, gelu, *tensors)
    output.detach().addmm_(hidden, dense(tensors[8]).T)
    return output


class _AllButDown(torch.autograd.Function):
    """Its backward pass is the whole MLP's. It keeps only the frozen parts of gate and up, and recomputes the rest."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, projection: HashedProjection, gelu: bool, *tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        gate_weight, _, gate_a, gate_b, up_weight, _, up_a, up_b, down_weight, _, down_a, down_b = tensors
        first_a, first_b = torch.cat([gate_a, up_a]).to(x.dtype), torch.cat([gate_b, up_b], 1).to(x.dtype)
        down_a, down_b = down_a.to(x.dtype), down_b.to(x.dtype)
        first_keys = projection.draw(x, 2)
        first_low = projection.forward(x, first_a, first_keys).mul_(projection.scale)
        gate, up = F.linear(x, dense(gate_weight)), F.linear(x, dense(up_weight))

        wide = gate, up, first_low, first_b, down_a, projection.draw(gate, 1)
        sizes = _sizes(gate, down_a, projection) | _tiles(gate, len(down_a))[0]
        grid = triton.cdiv(gate.shape[1], sizes["SPAN"]), triton.cdiv(len(x), sizes["ROWS"])
        hidden, lows = torch.empty_like(gate), x.new_empty(grid[0], len(x), len(down_a), dtype=torch.float32)
        _forward[grid](*wide, hidden, lows, projection.scale, GELU=gelu, **sizes)
        down_low = lows.sum(0).to(x.dtype)

        ctx.projection = projection
        ctx.gelu = gelu
        ctx.mark_non_differentiable(hidden)
        ctx.set_materialize_grads(False)
        frozen.save(ctx, x, first_a, first_keys, gate_weight, up_weight, down_weight, down_b, down_low, *wide)
        return F.linear(down_low, down_b), hidden

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: None) -> tuple[Tensor | None, ...]:
        x, first_a, first_keys, gate_weight, up_weight, down_weight, down_b, down_low, *wide = frozen.saved(ctx)
        projection, gate, first_b, down_a = ctx.projection, wide[0], wide[3], wide[4]
        to_down_low = (upstream @ down_b).mul_(projection.scale)
        to_gate, to_up = torch.empty_like(gate), upstream @ dense(down_weight)  # which starts as hidden's gradient

        rank, width = down_a.shape
        sizes = _sizes(gate, down_a, projection) | _tiles(gate, rank)[1]
        grid = triton.cdiv(width, sizes["COLUMNS"]), triton.cdiv(len(x), sizes["SPAN"])
        to_matrices = x.new_empty(grid[1], 3, width * rank, dtype=torch.float32)
        _backward[grid](*wide, to_down_low, to_gate, to_up, to_matrices, GELU=ctx.gelu, **sizes)
        to_gate_b, to_up_b, to_down_a = to_matrices.sum(0)

        to_first_low = torch.cat([to_gate @ first_b[:, :rank], to_up @ first_b[:, rank:]], 1).mul_(projection.scale)
        to_x, to_first_a = projection.backward(x, first_a, first_keys, to_first_low)
        to_x.addmm_(to_gate, dense(gate_weight)).addmm_(to_up, dense(up_weight))
        return (
            *(to_x, None, None),
            *(None, None, to_first_a[:rank], to_gate_b.view(width, rank)),
            *(None, None, to_first_a[rank:], to_up_b.view(width, rank)),
            *(None, None, to_down_a.view(rank, width), projection.outer(upstream, down_low)),
        )


def dropout_error(rank: int, rate: float, dtype: torch.dtype, device: torch.device) -> float:
    """The relative error of `fused` under dropout, on seeded inputs. Its frozen weights are too small to hide any."""
    shapes = [(384, 256), (384, 256), (256, 384)]

    def normal(key: object, *shape: int, std: float) -> Tensor:
        return noise.normal(str(key), torch.Size(shape), std, device).to(dtype)

    def run(function: Any, x: Tensor, *adapters: Tensor) -> Tensor:
        weights = (normal(index, *shape, std=0.01).to(x.dtype) for index, shape in enumerate(shapes))
        layers = zip(weights, [None] * 3, adapters[:3], adapters[3:], strict=True)
        return function(x, HashedProjection(1.0, rate), *chain(*layers))

    downs = [normal(("A", index), rank, shape[1], std=0.05) for index, shape in enumerate(shapes)]
    ups = [normal(("B", index), shape[0], rank, std=rank**-0.5) for index, shape in enumerate(shapes)]
    with torch.enable_grad(), torch.autocast(device.type, enabled=False):
        return relative_error(partial(run, fused), partial(run, plain), [normal("x", 150, 256, std=1), *downs, *ups])


def _sizes(gate: Tensor, down_a: Tensor, projection: HashedProjection) -> dict[str, int]:
    shape = {"height": len(gate), "width": gate.shape[1], "RANK": len(down_a), "RANKS": rank_block(len(down_a))}
    return shape | {"threshold": projection.threshold}


def _tiles(gate: Tensor, rank: int) -> tuple[dict[str, int], dict[str, int]]:
    """The tiles of the forward and the backward kernel."""
    if not lacks_tensor_cores(gate):
        return FORWARD_TILE, BACKWARD_TILE
    if gate.dtype is not torch.float32 and rank <= MIDDLE_RANK:
        return MIDDLE_FORWARD_TILE, MIDDLE_BACKWARD_TILE
    return SMALL_TILE, SMALL_TILE


@triton.jit
def _gating(gate, GELU: tl.constexpr):
    """Either activation is `gate * sigmoid(z)`. Returns that sigmoid, and z's derivative by the gate."""
    if GELU:
        return tl.sigmoid(gate * (LINEAR + CUBIC * gate * gate)), LINEAR + 3 * CUBIC * gate * gate
    else:  # noqa: RET505 - Triton compiles whatever follows the branch
        return tl.sigmoid(gate), 1.0


@triton.jit(do_not_specialize=["height", "threshold"])
def _forward(
    frozen_gate, frozen_up, first_low, first_b, down_a, keys, hidden, down_lows, scale, height, width, threshold,
    STAGES: tl.constexpr, GELU: tl.constexpr,
    RANK: tl.constexpr, RANKS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    span, rows, ranks = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.arange(0, RANKS)
    gate_ranks, up_ranks = ranks_of(0, 2, RANK, RANKS), ranks_of(1, 2, RANK, RANKS)
    gate_low = load(first_low, rows, gate_ranks, height, 2 * RANK)
    up_low = load(first_low, rows, up_ranks, height, 2 * RANK)
    down_low = tl.zeros((ROWS, RANKS), tl.float32)
    for start in tl.range(span * SPAN, min(width, (span + 1) * SPAN), COLUMNS, num_stages=STAGES):
        columns = start + tl.arange(0, COLUMNS)
        gate = dot(gate_low, load(first_b, columns, gate_ranks, width, 2 * RANK).T, None)
        gate += load(frozen_gate, rows, columns, height, width)
        up = dot(up_low, load(first_b, columns, up_ranks, width, 2 * RANK).T, None)
        up += load(frozen_up, rows, columns, height, width)
        output = (gate * _gating(gate, GELU)[0] * up).to(hidden.dtype.element_ty)
        store(hidden, rows, columns, height, width, output)
        if keys is not None:
            output = dropped(output, keys, rows, columns, height, width, threshold)
        down_low = dot(output, load(down_a, ranks, columns, RANK, width).T, down_low)
    store(down_lows + span.to(tl.int64) * height * RANK, rows, ranks, height, RANK, down_low * scale)


@triton.jit(do_not_specialize=["height", "threshold"])
def _backward(
    frozen_gate, frozen_up, first_low, first_b, down_a, keys,
    to_down_low, to_gates, to_ups, to_matrices, height, width, threshold, STAGES: tl.constexpr, GELU: tl.constexpr,
    RANK: tl.constexpr, RANKS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    dtype = to_gates.dtype.element_ty
    columns, span, ranks = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(1), tl.arange(0, RANKS)
    gate_ranks, up_ranks = ranks_of(0, 2, RANK, RANKS), ranks_of(1, 2, RANK, RANKS)
    gate_b = load(first_b, columns, gate_ranks, width, 2 * RANK)
    up_b = load(first_b, columns, up_ranks, width, 2 * RANK)
    own_down_a = load(down_a, ranks, columns, RANK, width)
    to_gate_b = tl.zeros((COLUMNS, RANKS), tl.float32)
    to_up_b = tl.zeros((COLUMNS, RANKS), tl.float32)
    to_down_a = tl.zeros((COLUMNS, RANKS), tl.float32)
    for start in tl.range(span * SPAN, min(height, (span + 1) * SPAN), ROWS, num_stages=STAGES):
        rows = start + tl.arange(0, ROWS)
        gate_low = load(first_low, rows, gate_ranks, height, 2 * RANK)
        up_low = load(first_low, rows, up_ranks, height, 2 * RANK)
        own_to_down_low = load(to_down_low, rows, ranks, height, RANK)
        gate = dot(gate_low, gate_b.T, None) + load(frozen_gate, rows, columns, height, width)
        up = dot(up_low, up_b.T, None) + load(frozen_up, rows, columns, height, width)
        sigmoid, slope = _gating(gate, GELU)
        activation = gate * sigmoid

        hidden, to_hidden = (activation * up).to(dtype), dot(own_to_down_low, own_down_a, None)
        if keys is not None:
            hidden = dropped(hidden, keys, rows, columns, height, width, threshold)
            to_hidden = dropped(to_hidden, keys, rows, columns, height, width, threshold)
        to_down_a = dot(hidden.T, own_to_down_low, to_down_a)
        to_hidden += load(to_ups, rows, columns, height, width)

        to_up = (to_hidden * activation).to(dtype)
        to_gate = (to_hidden * up * (sigmoid + activation * (1 - sigmoid) * slope)).to(dtype)
        store(to_ups, rows, columns, height, width, to_up)
        store(to_gates, rows, columns, height, width, to_gate)
        to_gate_b = dot(to_gate.T, gate_low, to_gate_b)
        to_up_b = dot(to_up.T, up_low, to_up_b)
    to_matrices += span.to(tl.int64) * 3 * width * RANK
    store(to_matrices, columns, ranks, width, RANK, to_gate_b)
    store(to_matrices + width * RANK, columns, ranks, width, RANK, to_up_b)
    store(to_matrices + 2 * width * RANK, ranks, columns, RANK, width, to_down_a.T)

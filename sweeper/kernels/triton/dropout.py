"""LoRA's dropout inside its low-rank matmuls, so that neither a mask nor a dropped input is ever stored.

torch's generator draws one key for each row and each column of each adapter's mask, and an element is a hash of its two
keys. So seeds, checkpointing and CUDA graphs treat it like any other dropout.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sweeper.kernels.frozen import Quantized, Weight, dense
from sweeper.kernels.lora import Projection
from sweeper.kernels.triton import decoding, dequantising
from sweeper.kernels.triton.tiles import dot, lacks_tensor_cores, load, rank_block, store

FIRST, SECOND, SHIFT = tl.constexpr(0x2C1B3C6D), tl.constexpr(0x297A2D39), tl.constexpr(15)  # of the hash
LARGEST_RANK = 128  # whose tiles fit in the shared memory of every card; above it, the plain form runs
SPAN = 1024  # rows that one program sums A's gradient over
FORWARD_TILE = {"ROWS": 32, "COLUMNS": 128, "num_warps": 4}
TO_INPUT_TILE = {"ROWS": 64, "COLUMNS": 128, "num_warps": 4}
TO_DOWN_TILE = {"ROWS": 64, "COLUMNS": 64, "num_warps": 4}
SMALL_TILE = {"ROWS": 32, "COLUMNS": 32, "num_warps": 4}  # without tensor cores, larger tiles take long to compile


class HashedProjection(Projection):
    @property
    def threshold(self) -> int:
        """An element is kept if its hash, a signed 32-bit number, is at least this."""
        return int(self.rate * 2**32) - 2**31

    @staticmethod
    def taking(weight: Weight) -> Weight:
        return dequantising.Fused(weight.packed, weight.state) if isinstance(weight, Quantized) else weight

    def draw(self, x: Tensor, adapters: int) -> Tensor | None:
        if not self.rate:
            return None
        return torch.randint(-(2**31), 2**31, (adapters, sum(x.shape)), dtype=torch.int32, device=x.device)

    def masks(self, x: Tensor, drawn: Tensor) -> Tensor:
        """The plain form of `dropped`."""
        column_keys, row_keys = drawn.split([x.shape[1], x.shape[0]], dim=1)
        bits = (row_keys[:, :, None] ^ column_keys[:, None, :]) * FIRST.value
        return (bits ^ (bits >> SHIFT.value)) * SECOND.value >= self.threshold

    def outer(self, upstream: Tensor, x: Tensor) -> Tensor:
        """In fp32 at once, which saves autograd a cast."""
        return upstream.T @ x if x.dtype is torch.float32 else torch.mm(upstream.T, x, out_dtype=torch.float32)

    def decode(self, x: Tensor, *tensors: Tensor) -> Tensor:
        weight, bias, down, up = tensors
        if self.rate or len(down) > decoding.LARGEST_RANK:
            return super().decode(x, *tensors)
        return decoding.linear(x, self.scale, dense(weight), bias, down, up)

    def forward(self, x: Tensor, down: Tensor, drawn: Tensor | None) -> Tensor:
        if drawn is None or len(down) > LARGEST_RANK * len(drawn):
            return super().forward(x, down, None if drawn is None else self.masks(x, drawn))
        low, tile = x.new_empty(len(x), len(down)), _tile(x, FORWARD_TILE)
        grid = len(drawn), triton.cdiv(len(x), tile["ROWS"])
        _forward[grid](x, down, drawn, low, **self._sizes(x, down, drawn), **tile)
        return low

    def backward(self, x: Tensor, down: Tensor, drawn: Tensor | None, upstream: Tensor) -> tuple[Tensor, Tensor]:
        if drawn is None or len(down) > LARGEST_RANK * len(drawn):
            return super().backward(x, down, None if drawn is None else self.masks(x, drawn), upstream)
        sizes, spans = self._sizes(x, down, drawn), triton.cdiv(len(x), SPAN)
        to_x, tile = torch.empty_like(x), _tile(x, TO_INPUT_TILE)
        grid = triton.cdiv(len(x), tile["ROWS"]), triton.cdiv(x.shape[1], tile["COLUMNS"])
        _to_input[grid](upstream, down, drawn, to_x, **sizes, **tile)
        to_down, tile = x.new_empty(spans, *down.shape, dtype=torch.float32), _tile(x, TO_DOWN_TILE)
        _to_down[len(drawn), triton.cdiv(x.shape[1], tile["COLUMNS"]), spans](
            upstream, x, drawn, to_down, SPAN=SPAN, **sizes, **tile
        )
        return to_x, to_down.sum(0)

    def _sizes(self, x: Tensor, down: Tensor, drawn: Tensor) -> dict[str, int]:
        rank = len(down) // len(drawn)
        shape = {"height": len(x), "width": x.shape[1], "ADAPTERS": len(drawn), "RANK": rank, "RANKS": rank_block(rank)}
        return shape | {"threshold": self.threshold}


def _tile(x: Tensor, usual: dict[str, int]) -> dict[str, int]:
    return SMALL_TILE if lacks_tensor_cores(x) else usual


@triton.jit
def dropped(tile, keys, rows, columns, height, width, threshold):
    """The tile with zeros where one adapter's `keys` drop it: `width` for the columns, then `height` for the rows."""
    row_keys = tl.load(keys + width + rows, rows < height, 0)
    bits = (row_keys[:, None] ^ tl.load(keys + columns, columns < width, 0)[None, :]) * FIRST
    return tl.where((bits ^ (bits >> SHIFT)) * SECOND >= threshold, tile, tl.zeros_like(tile))


@triton.jit
def ranks_of(adapter, ADAPTERS: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr):
    """One adapter's indices among the joined ranks. Those that only fill the tile lie outside."""
    own = tl.arange(0, RANKS)
    if RANK == RANKS:
        return adapter * RANK + own
    else:  # noqa: RET505, since Triton would compile what follows a return
        return tl.where(own < RANK, adapter * RANK + own, ADAPTERS * RANK)


@triton.jit(do_not_specialize=["height", "threshold"])
def _forward(
    x, down, keys, low, height, width, threshold,
    ADAPTERS: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    adapter, rows = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    ranks = ranks_of(adapter, ADAPTERS, RANK, RANKS)
    keys += adapter * (height + width)
    total = tl.zeros((ROWS, RANKS), tl.float32)
    for start in range(0, width, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        kept = dropped(load(x, rows, columns, height, width), keys, rows, columns, height, width, threshold)
        total = dot(kept, load(down, ranks, columns, ADAPTERS * RANK, width).T, total)
    store(low, rows, ranks, height, ADAPTERS * RANK, total)


@triton.jit(do_not_specialize=["height", "threshold"])
def _to_input(
    upstream, down, keys, to_x, height, width, threshold,
    ADAPTERS: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for adapter in tl.static_range(ADAPTERS):
        ranks = ranks_of(adapter, ADAPTERS, RANK, RANKS)
        own_upstream = load(upstream, rows, ranks, height, ADAPTERS * RANK)
        own = dot(own_upstream, load(down, ranks, columns, ADAPTERS * RANK, width), None)
        total += dropped(own, keys + adapter * (height + width), rows, columns, height, width, threshold)
    store(to_x, rows, columns, height, width, total)


@triton.jit(do_not_specialize=["height", "threshold"])
def _to_down(
    upstream, x, keys, to_down, height, width, threshold, SPAN: tl.constexpr,
    ADAPTERS: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    adapter, columns, span = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(2)
    ranks = ranks_of(adapter, ADAPTERS, RANK, RANKS)
    keys += adapter * (height + width)
    total = tl.zeros((COLUMNS, RANKS), tl.float32)
    for start in range(span * SPAN, min(height, (span + 1) * SPAN), ROWS):
        rows = start + tl.arange(0, ROWS)
        kept = dropped(load(x, rows, columns, height, width), keys, rows, columns, height, width, threshold)
        total = dot(kept.T, load(upstream, rows, ranks, height, ADAPTERS * RANK), total)
    store(to_down + span * ADAPTERS * RANK * width, ranks, columns, ADAPTERS * RANK, width, total.T)

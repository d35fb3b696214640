"""Kernels for one new token in each of a few rows. There a step costs its launches, and one reading of its operands."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sweeper.kernels.triton.tiles import dot, lacks_tensor_cores, load, rank_block, store

LARGEST_RANK = 32  # every program reads all of an adapter's A
LINEAR_TILE = {"ROWS": 32, "COLUMNS": 32, "DEPTH": 128, "num_warps": 2, "num_stages": 4}
SMALL_LINEAR_TILE = LINEAR_TILE | {"DEPTH": 32}
KEY_TILE_BYTES = 2**14


def linear(x: Tensor, scale: float, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor) -> Tensor:
    """A LoRA layer in one launch. The adapter is read in its own dtype, and is not merged."""
    tile = SMALL_LINEAR_TILE if lacks_tensor_cores(x) else LINEAR_TILE
    output = x.new_empty(len(x), len(weight))
    matrices = (each.contiguous() for each in (x, weight, down, up))
    grid = triton.cdiv(len(weight), tile["COLUMNS"]), triton.cdiv(len(x), tile["ROWS"])
    _linear[grid](*matrices, bias, output, scale, *output.shape, *down.shape, RANK=rank_block(len(down)), **tile)
    return output


def attention(
    heads: list[Tensor], keys: Tensor, values: Tensor, positions: Tensor, scale: float, window: int | None
) -> Tensor:
    """Add each row's new key and value to a cache at its position, and attend over the cache up to there.

    `heads` are the query, key and value, as (rows, heads, head size). The cache is (rows, heads, capacity, head size).
    """
    query, key, value = (each.contiguous() for each in heads)
    rows, key_heads, capacity, size = keys.shape
    group = query.shape[1] // key_heads
    size_block = max(16, triton.next_power_of_2(size))
    key_block = min(64, max(16, KEY_TILE_BYTES // (size_block * keys.itemsize)))
    blocks = {"GROUP": rank_block(group), "SIZE": size_block, "KEYS": 16 if lacks_tensor_cores(query) else key_block}
    output = torch.empty_like(query)
    tensors = query, key, value, keys, values, positions, output
    _attend[rows, key_heads](*tensors, scale, window or capacity, capacity, group, size, **blocks, num_stages=3)
    return output


@triton.jit(do_not_specialize=["height"])
def _linear(
    x,
    weight,
    down,
    up,
    bias,
    output,
    scale,
    height,
    width,
    rank,
    depth,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    dtype = x.dtype.element_ty
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    ranks = tl.arange(0, RANK)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    low = tl.zeros((ROWS, RANK), tl.float32)
    for start in range(0, depth, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        inputs = load(x, rows, inner, height, depth)
        total = dot(inputs, load(weight, columns, inner, width, depth).T, total)
        low = dot(inputs, load(down, ranks, inner, rank, depth).to(dtype).T, low)
    total = dot((low * scale).to(dtype), load(up, columns, ranks, width, rank).to(dtype).T, total)
    if bias is not None:
        total += tl.load(bias + columns, columns < width, 0.0)[None, :]
    store(output, rows, columns, height, width, total.to(dtype))


@triton.jit
def _attend(
    query,
    key,
    value,
    keys,
    values,
    positions,
    output,
    scale,
    window,
    capacity,
    group,
    size,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    KEYS: tl.constexpr,
):
    """One program takes a row's key head, with the query heads that share it. Its sums begin with the new token."""
    head = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)).to(tl.int64)
    position = tl.load(positions + tl.program_id(0)).to(tl.int32)
    members = tl.arange(0, GROUP)
    columns = tl.arange(0, SIZE)
    keys += head * capacity * size
    values += head * capacity * size
    new_key = tl.load(key + head * size + columns, columns < size, 0.0)
    new_value = tl.load(value + head * size + columns, columns < size, 0.0)
    tl.store(keys + position * size + columns, new_key, columns < size)
    tl.store(values + position * size + columns, new_value, columns < size)

    queries = load(query + head * group * size, members, columns, group, size)
    largest = tl.sum(queries.to(tl.float32) * new_key.to(tl.float32)[None, :], 1) * scale
    sums = tl.full((GROUP,), 1.0, tl.float32)
    total = tl.zeros((GROUP, SIZE), tl.float32) + new_value.to(tl.float32)[None, :]
    for start in range(tl.maximum(0, position + 1 - window), position, KEYS):
        tokens = start + tl.arange(0, KEYS)
        scores = dot(queries, load(keys, tokens, columns, position, size).T, None) * scale
        scores = tl.where((tokens < position)[None, :], scores, -float("inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        shares = tl.exp(scores - new_largest[:, None])
        fading = tl.exp(largest - new_largest)
        sums = sums * fading + tl.sum(shares, 1)
        total = dot(shares.to(queries.dtype), load(values, tokens, columns, position, size), total * fading[:, None])
        largest = new_largest
    store(output + head * group * size, members, columns, group, size, (total / sums[:, None]).to(queries.dtype))

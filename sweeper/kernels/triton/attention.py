"""Causal attention within many short sequences. Its tensors are contiguous, and (tokens, heads, head size).

Flash attention gives each sequence and each query head tiles of their own, which short sequences leave half empty.
Here a tile's rows are a few consecutive tokens, whichever sequences they belong to, with all the query heads that share
a key head. So keys are read once for those heads, and their gradients need no sum over heads afterwards.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from sweeper.errors import Unsupported
from sweeper.kernels.triton.tiles import dot
from sweeper.kernels.varlen import Bounds, Call

FORWARD_TILE = {"ROWS": 64, "KEYS": 32, "num_warps": 4, "num_stages": 3}
TO_QUERY_TILE = {"ROWS": 64, "KEYS": 32, "num_warps": 4, "num_stages": 2}
TO_KEY_TILE = {"ROWS": 64, "KEYS": 64, "num_warps": 4, "num_stages": 2}
LOG2_E = tl.constexpr(math.log2(math.e))


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *qkv: Tensor) -> Tensor:
        ctx.call, output = call, torch.empty_like(qkv[0])
        ctx.save_for_backward(*qkv, output, *forward(call.bounds, call.scale, *qkv, output))
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        *qkv, output, log_sums = ctx.saved_tensors
        gradients = [torch.empty_like(tensor) for tensor in qkv]
        backward(ctx.call.bounds, ctx.call.scale, [upstream.contiguous(), *qkv, output], gradients, log_sums)
        return None, *gradients


def forward(bounds: Bounds, scale: float, *tensors: Tensor) -> list[Tensor]:
    """Takes query, key and value, and an output to fill. Returns each row's log-sum-exp in base 2, for `backward`."""
    query, key, firsts = *tensors[:2], bounds.by_token[0]
    if not len(query) == len(key) == len(firsts):  # the kernels would read and write past the shorter
        raise Unsupported("the model attends over other tokens than its batch's; try batching=padded attention=eager")
    log_sums = query.new_empty(key.shape[1], _rows(query, key), dtype=torch.float32)
    grid = triton.cdiv(_rows(query, key), FORWARD_TILE["ROWS"]) * key.shape[1]
    _forward[grid,](*tensors, log_sums, firsts, scale, **_sizes(query, key), **FORWARD_TILE)
    return [log_sums]


def backward(bounds: Bounds, scale: float, tensors: list[Tensor], gradients: list[Tensor], log_sums: Tensor) -> None:
    """Fill the `gradients` of query, key and value. `tensors` are the output's gradient, those three and the output."""
    (upstream, query, key, value, output), (firsts, ends) = tensors, bounds.by_token
    shared = upstream, query, key, value, log_sums, torch.empty_like(log_sums)
    grid = triton.cdiv(_rows(query, key), TO_QUERY_TILE["ROWS"]) * key.shape[1]
    _to_query[grid,](*shared, output, gradients[0], firsts, scale, **_sizes(query, key), **TO_QUERY_TILE)
    grid = triton.cdiv(len(key), TO_KEY_TILE["KEYS"]) * key.shape[1]
    _to_key[grid,](*shared, *gradients[1:], ends, scale, **_sizes(query, key), **TO_KEY_TILE)


def _rows(query: Tensor, key: Tensor) -> int:
    """Of one key head."""
    return len(query) * query.shape[1] // key.shape[1]


def _sizes(query: Tensor, key: Tensor) -> dict[str, int]:
    return {"tokens": len(key), "HEADS": key.shape[1], "GROUP": query.shape[1] // key.shape[1], "SIZE": key.shape[2]}


@triton.jit
def _places(rows, head, HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr):
    """Where these rows of a key head lie. Keys and values have a `GROUP` of 1."""
    vectors = (rows // GROUP * HEADS + head) * GROUP + rows % GROUP
    return vectors.to(tl.int64)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]


@triton.jit
def _query_tile(tokens, HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr):
    """This program's key head, its top row, all its rows, each row's token, and where those rows lie."""
    head, top = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS * ROWS
    rows = tl.minimum(top + tl.arange(0, ROWS), tokens * GROUP - 1)  # the last tile repeats its last row
    return head, top, rows, rows // GROUP, _places(rows, head, HEADS, GROUP, SIZE)


@triton.jit
def _seen(keys, first, own):
    """The causal mask: a row sees the keys from its sequence's first token to its own."""
    return (keys[None, :] >= first[:, None]) & (keys[None, :] <= own[:, None])


@triton.jit
def _keys_and_values(key, value, keys, head, end, HEADS: tl.constexpr, SIZE: tl.constexpr):
    places, inside = _places(keys, head, HEADS, 1, SIZE), (keys < end)[:, None]
    return tl.load(key + places, inside, 0.0), tl.load(value + places, inside, 0.0)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["firsts"])
def _forward(
    query, key, value, output, log_sums, firsts, scale, tokens,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    head, top, rows, own, places = _query_tile(tokens, HEADS, GROUP, SIZE, ROWS)
    first, end, queries = tl.load(firsts + own), tl.max(own) + 1, tl.load(query + places)
    largest, total = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    mixed = tl.zeros((ROWS, SIZE), tl.float32)
    for start in range(tl.load(firsts + top // GROUP), end, KEYS):
        columns = start + tl.arange(0, KEYS)
        keys, values = _keys_and_values(key, value, columns, head, end, HEADS, SIZE)
        seen = _seen(columns, first, own)
        scores = tl.where(seen, dot(queries, keys.T, None) * (scale * LOG2_E), -float("inf"))
        before, largest = largest, tl.maximum(largest, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - largest[:, None]), tl.exp2(before - largest)
        total = total * shrink + tl.sum(weights, 1)
        mixed = dot(weights.to(values.dtype), values, mixed * shrink[:, None])
    tl.store(output + places, mixed / total[:, None])
    tl.store(log_sums + head * tokens * GROUP + rows, largest + tl.log2(total))


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["firsts"])
def _to_query(
    upstream, query, key, value, log_sums, means, output, to_query, firsts, scale, tokens,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Also fills `means`: for each row, the weights' gradients averaged by the weights, which softmax subtracts."""
    head, top, rows, own, places = _query_tile(tokens, HEADS, GROUP, SIZE, ROWS)
    first, end, queries = tl.load(firsts + own), tl.max(own) + 1, tl.load(query + places)
    upstreams, log_sum = tl.load(upstream + places), tl.load(log_sums + head * tokens * GROUP + rows)
    mean = tl.sum(upstreams.to(tl.float32) * tl.load(output + places).to(tl.float32), 1)
    tl.store(means + head * tokens * GROUP + rows, mean)
    to_queries = tl.zeros((ROWS, SIZE), tl.float32)
    for start in range(tl.load(firsts + top // GROUP), end, KEYS):
        columns = start + tl.arange(0, KEYS)
        keys, values = _keys_and_values(key, value, columns, head, end, HEADS, SIZE)
        seen = _seen(columns, first, own)
        weights = tl.where(seen, tl.exp2(dot(queries, keys.T, None) * (scale * LOG2_E) - log_sum[:, None]), 0.0)
        to_scores = weights * (dot(upstreams, values.T, None) - mean[:, None])
        to_queries = dot(to_scores.to(keys.dtype), keys, to_queries)
    tl.store(to_query + places, to_queries * scale)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["ends"])
def _to_key(
    upstream, query, key, value, log_sums, means, to_key, to_value, ends, scale, tokens,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Its scores are transposed: a row of them for each key."""
    head, top = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS * KEYS
    own = tl.minimum(top + tl.arange(0, KEYS), tokens - 1)
    keys, values = _keys_and_values(key, value, own, head, tokens, HEADS, SIZE)
    first_row, end_row = own * GROUP, tl.load(ends + own) * GROUP
    end = tl.max(end_row)
    to_keys, to_values = tl.zeros((KEYS, SIZE), tl.float32), tl.zeros((KEYS, SIZE), tl.float32)
    for start in range(top * GROUP, end, ROWS):
        rows = start + tl.arange(0, ROWS)
        places, inside = _places(rows, head, HEADS, GROUP, SIZE), rows < end
        queries = tl.load(query + places, inside[:, None], 0.0)
        upstreams = tl.load(upstream + places, inside[:, None], 0.0)
        log_sum = tl.load(log_sums + head * tokens * GROUP + rows, inside, 0.0)
        mean = tl.load(means + head * tokens * GROUP + rows, inside, 0.0)
        seen = (rows[None, :] >= first_row[:, None]) & (rows[None, :] < end_row[:, None])
        weights = tl.where(seen, tl.exp2(dot(keys, queries.T, None) * (scale * LOG2_E) - log_sum[None, :]), 0.0)
        to_values = dot(weights.to(values.dtype), upstreams, to_values)
        to_scores = weights * (dot(values, upstreams.T, None) - mean[None, :])
        to_keys = dot(to_scores.to(keys.dtype), queries, to_keys)
    places = _places(own, head, HEADS, 1, SIZE)
    tl.store(to_key + places, to_keys * scale)
    tl.store(to_value + places, to_values)

"""Attention within each sequence of a flattened batch, by cuDNN for the long ones and another kernel for the rest."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sweeper.kernels import card
from sweeper.kernels.varlen import Bounds, Call, aten, extent, flash, heads_first, require, tokens_first, triton_takes

STEP = 256  # lengths are rounded up to this, since cuDNN spends 60 ms planning each new one
IGNORE_ROW = 1e9  # as a log-sum-exp, it makes every probability of its row zero


def attend(call: Call, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    if call.window or call.dropout or not call.causal:
        return flash(call, query, key, value)
    require("cudnn", call, query, key, value)  # whatever the lengths, so that a short probe is refused too
    require("flash", call, query, key, value)
    return _LongByCudnn.apply(call, query.contiguous(), key.contiguous(), value.contiguous())


def count_long(call: Call) -> int:
    """How many leading sequences cuDNN takes."""
    return (
        0
        if call.window or call.dropout or not call.causal
        else len(call.bounds.lengths) - len(call.bounds.short.lengths)
    )


class _LongByCudnn(torch.autograd.Function):
    """Rounds each length up by reading on into the next sequence. The causal mask hides those extra rows."""

    @staticmethod
    def forward(ctx: Any, call: Call, *qkv: Tensor) -> Tensor:
        long = count_long(call)
        starts = call.bounds.starts
        ctx.spans = list(pairwise(starts[: long + 1]))
        ctx.scale = call.scale
        ctx.short = slice(starts[long], None)
        ctx.rest = call.bounds.short
        ctx.kernel = _kernel_for_short(call.bounds.device, qkv[0].shape[2])
        output = qkv[0].new_empty((*qkv[0].shape[:2], qkv[2].shape[2]))
        states = []
        for start, end in ctx.spans:
            rounded = (_rounded(tensor, start, end) for tensor in qkv)
            result = aten._scaled_dot_product_cudnn_attention(*rounded, None, True, 0.0, True, scale=call.scale)
            output[start:end] = tokens_first(result[0])[: end - start]
            result[1][:, :, end - start :] = IGNORE_ROW
            states += [result[1], result[6], result[7]]  # log-sum-exp, and the state of the unused dropout
        if ctx.rest.lengths:
            states += ctx.kernel.forward(ctx.rest, call.scale, *(tensor[ctx.short] for tensor in (*qkv, output)))
        ctx.save_for_backward(*qkv, output, *states)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, *states = ctx.saved_tensors
        tensors = upstream.contiguous(), query, key, value, output
        gradients = [torch.empty_like(tensor) for tensor in (query, key, value)]
        for index, (start, end) in enumerate(ctx.spans):
            rounded = [_rounded(tensor, start, end) for tensor in tensors]
            size = rounded[0].shape[2]
            arguments = *rounded, *states[3 * index : 3 * index + 3], None, None, None, size, size, 0.0, True
            parts = aten._scaled_dot_product_cudnn_attention_backward(*arguments, scale=ctx.scale)
            for gradient, part in zip(gradients, parts, strict=True):
                gradient[start:end] = tokens_first(part)[: end - start]
        if ctx.rest.lengths:
            short = ([tensor[ctx.short] for tensor in each] for each in (tensors, gradients))
            ctx.kernel.backward(ctx.rest, ctx.scale, *short, *states[3 * len(ctx.spans) :])
        return None, *gradients


class _ShortByFlash:
    """The two functions of `triton.attention`, for the cards and heads that it is not made for."""

    @staticmethod
    def forward(bounds: Bounds, scale: float, *tensors: Tensor) -> list[Tensor]:
        *qkv, output = tensors
        output[:], *state, _ = aten._flash_attention_forward(*qkv, *extent(bounds), 0.0, True, False, scale=scale)
        return state

    @staticmethod
    def backward(bounds: Bounds, scale: float, tensors: list[Tensor], gradients: list[Tensor], *state: Tensor) -> None:
        parts = aten._flash_attention_backward(*tensors, state[0], *extent(bounds), 0.0, True, *state[1:], scale=scale)
        for gradient, part in zip(gradients, parts, strict=True):
            gradient[:] = part


@cache
def _kernel_for_short(device: torch.device, head_size: int) -> Any:
    """Ours where it has been measured to beat flash: no cell times the two against each other."""
    is_hopper = torch.version.cuda and card.of(device).capability == (9, 0)
    is_made_for_it = is_hopper and triton_takes(head_size, head_size) and find_spec("triton")
    return import_module("sweeper.kernels.triton.attention") if is_made_for_it else _ShortByFlash


def _rounded(tensor: Tensor, start: int, end: int) -> Tensor:
    size = end - start + (start - end) % STEP
    rows = tensor[start : start + size]
    return heads_first(rows if len(rows) == size else F.pad(rows, (0, 0, 0, 0, 0, size - len(rows))))

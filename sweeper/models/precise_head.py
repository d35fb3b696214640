"""Summing the gradient of a head's input a block of the vocabulary at a time, for comparisons in fp32.

A trained model gives most tokens next to no probability. A matmul that adds the whole vocabulary in one run, as some
do for some numbers of rows, rounds those terms away. On SmolLM2 that moves every gradient by 2e-4, and so would make
two honest ways to batch one step differ by as much as a fault.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

BLOCK = 1024  # which leaves 3e-6 there


def precise_head(model: Any) -> AbstractContextManager[Any]:
    """Only a head that computes in fp32 is changed, and only its backward pass."""
    if (head := model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None) is None:
        return nullcontext()
    own_forward = head.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        with _OnLinear():
            return own_forward(*args, **kwargs)

    return patch.object(head, "forward", torch.compiler.disable(forward))


class _OnLinear(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and len(args) == 3 and len(args[1]) > BLOCK and _in_fp32(args[0]):
            return _InBlocks.apply(*args)
        return func(*args, **(kwargs or {}))


def _in_fp32(x: Tensor) -> bool:
    return x.dtype is torch.float32 and not torch.is_autocast_enabled(x.device.type)


class _InBlocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight, bias).detach()  # or it may be a view, which nobody could change in place

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        (x, weight), (_, trains_weight, trains_bias) = ctx.saved_tensors, ctx.needs_input_grad
        rows, to_x = upstream.reshape(-1, len(weight)), torch.zeros_like(x)
        for own_rows, block in zip(rows.split(BLOCK, 1), weight.split(BLOCK), strict=True):
            to_x += (own_rows @ block).view_as(x)
        to_weight = rows.T @ x.reshape(-1, x.shape[-1]) if trains_weight else None
        return to_x, to_weight, rows.sum(0) if trains_bias else None

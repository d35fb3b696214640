"""Precise sums over the vocabulary, for comparisons in fp32.

A trained model gives most tokens next to no probability, and a sum that adds them one by one rounds them away. Matmuls
do that for some numbers of rows, and so does a CPU's softmax. On SmolLM2 each moves every gradient by 1e-4 or more, so
two honest forms of one step would differ by as much as a fault.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sweeper.kernels.upcast_table import UpcastTable

BLOCK = 1024  # vocabulary entries per partial sum; on SmolLM2 the gradient's error is then 3e-6


@contextmanager
def precise_head(model: Any) -> Iterator[None]:
    """In this block, an fp32 head sums its input's gradient in blocks, and a CPU's cross entropy is in fp64."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    with ExitStack() as stack:
        if head is not None:
            in_blocks = torch.compiler.disable(partial(_in_blocks, head.forward))
            # Patch what F.cross_entropy calls, since a user's code may have imported or replaced that function.
            in_fp64 = partial(_in_fp64, torch._C._nn.cross_entropy_loss)
            stack.enter_context(patch.object(head, "forward", in_blocks))
            stack.enter_context(patch.object(torch._C._nn, "cross_entropy_loss", in_fp64))
        yield


def _in_blocks(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _OnLinear():
        return forward(*args, **kwargs)


def _in_fp64(cross_entropy: Callable[..., Tensor], logits: Tensor, targets: Tensor, weight: Any, *more: Any) -> Tensor:
    is_traced = type(logits) is not Tensor  # by the compiler, whose code would outlive the block
    if is_traced or not (logits.is_cpu and logits.ndim > 1 and logits.shape[1] > BLOCK and _in_fp32(logits)):
        return cross_entropy(logits, targets, weight, *more)
    return cross_entropy(logits.double(), targets, None if weight is None else weight.double(), *more).float()


class _OnLinear(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and len(args) == 3 and len(args[1]) > BLOCK and _in_fp32(args[0]):
            return _InBlocks.apply(*args)
        return func(*args, **(kwargs or {}))


def _in_fp32(x: Tensor) -> bool:
    return x.dtype is torch.float32 and not torch.is_autocast_enabled(x.device.type)


def _blocks_of(weight: Tensor) -> Iterator[Tensor]:
    """One at a time, since a whole head in fp32 would not fit beside a 4-bit model on a small card."""
    return (weight[start : start + BLOCK] for start in range(0, len(weight), BLOCK))


class _InBlocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        if not isinstance(weight, UpcastTable):
            return F.linear(x, weight, bias).detach()  # autograd forbids in-place changes to a Function's view
        logits = x.new_empty(*x.shape[:-1], len(weight))
        for columns, block in zip(logits.split(BLOCK, -1), _blocks_of(weight), strict=True):
            columns.copy_(F.linear(x, block))
        return logits if bias is None else logits.add_(bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        _, trains_weight, trains_bias = ctx.needs_input_grad
        rows = upstream.reshape(-1, len(weight))
        to_x = torch.zeros_like(x)
        for own_rows, block in zip(rows.split(BLOCK, 1), _blocks_of(weight), strict=True):
            to_x += (own_rows @ block).view_as(x)
        to_weight = rows.T @ x.reshape(-1, x.shape[-1]) if trains_weight else None
        return to_x, to_weight, rows.sum(0) if trains_bias else None

"""Gathering rows that may be taken many times each."""

from typing import Any

import torch
from torch import Tensor


def gathered(source: Tensor, index: Tensor) -> Tensor:
    """`source[index]`. An index of `len(source)` marks an unused row, whose value and gradient mean nothing."""
    return _Gather.apply(source, index)


class _Gather(torch.autograd.Function):
    """torch's own backward pass would add the copies' gradients up in 16 bits, one at a time."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, index: Tensor) -> Tensor:
        ctx.rows = len(source)
        ctx.save_for_backward(index)
        return source.index_select(0, index.clamp(max=len(source) - 1))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (index,) = ctx.saved_tensors
        wide = upstream.to(torch.promote_types(upstream.dtype, torch.float32))
        total = wide.new_zeros(ctx.rows + 1, *upstream.shape[1:]).index_add_(0, index, wide)
        return total[:-1].to(upstream.dtype), None

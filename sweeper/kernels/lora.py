"""LoRA layers that read the same input, computed together.

`tensors` holds four for each layer: its frozen weight and bias, and its adapter's A and B. Each layer gives one output.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def plain(x: Tensor, scale: float, *tensors: Tensor) -> tuple[Tensor, ...]:
    layers = zip(*(tensors[index::4] for index in range(4)), strict=True)
    return tuple(F.linear(x, weight, bias) + scale * x @ down.T @ up.T for weight, bias, down, up in layers)


class Fused(torch.autograd.Function):
    """Writes the LoRA matmul first, and accumulates the frozen matmul onto it, which makes the addition free."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: float, *tensors: Tensor) -> Any:
        weights, biases, downs, ups = (tensors[index::4] for index in range(4))
        ctx.scale, ctx.ranks = scale, [down.shape[0] for down in downs]
        down, ups = _joined(downs, dim=0).to(x.dtype), tuple(up.to(x.dtype) for up in ups)
        low = F.linear(x, down).mul_(scale)
        ctx.save_for_backward(x, down, low, *weights, *ups)
        layers = zip(low.split_with_sizes(ctx.ranks, 1), ups, biases, weights, strict=True)
        return tuple(F.linear(own_low, up, bias).addmm_(x, weight.T) for own_low, up, bias, weight in layers)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        x, down, low, *matrices = ctx.saved_tensors
        weights, ups = matrices[: len(upstreams)], matrices[len(upstreams) :]
        to_low = _joined(list(map(torch.mm, upstreams, ups)), dim=1).mul_(ctx.scale)
        to_x = to_low @ down if ctx.needs_input_grad[0] else None
        to_downs, lows = (to_low.T @ x).split_with_sizes(ctx.ranks), low.split_with_sizes(ctx.ranks, 1)
        to_tensors: list[Tensor | None] = []
        for upstream, weight, to_down, own_low in zip(upstreams, weights, to_downs, lows, strict=True):
            if to_x is not None:
                to_x.addmm_(upstream, weight)
            to_tensors += [None, None, to_down, upstream.T @ own_low]
        return to_x, None, *to_tensors


def _joined(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return torch.cat(list(tensors), dim) if len(tensors) > 1 else tensors[0]

"""LoRA layers that read the same input, computed together.

`tensors` holds four for each layer: its frozen weight and bias, and its adapter's A and B. Each layer gives one output.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sweeper.kernels import frozen
from sweeper.kernels.frozen import dense

MOST_DECODED_ROWS = 128


def is_decoding(x: Tensor) -> bool:
    """Whether a layer's input is one token in each of a few rows, and needs no gradient."""
    return x.ndim == 3 and x.shape[1] == 1 and 0 < len(x) <= MOST_DECODED_ROWS and not torch.is_grad_enabled()


@dataclass
class Projection:
    """The adapters' A matrices on an input, after dropout. Each adapter drops other elements of it, as in PEFT.

    `down` is the matrices, one below the other. The caller multiplies by `scale`.
    """

    lora_scale: float
    rate: float = 0.0

    @property
    def scale(self) -> float:
        return self.lora_scale / (1 - self.rate)

    @staticmethod
    def taking(weight: frozen.Weight) -> frozen.Weight:
        """The frozen weight in the form that goes with these kernels."""
        return weight

    def draw(self, x: Tensor, adapters: int) -> Tensor | None:
        """The random numbers that decide which elements are kept."""
        return x.new_empty((adapters, *x.shape), dtype=torch.bool).bernoulli_(1 - self.rate) if self.rate else None

    def masks(self, x: Tensor, drawn: Tensor) -> Tensor:
        return drawn

    def outer(self, upstream: Tensor, x: Tensor) -> Tensor:
        """The gradient of a matrix, from that of its output and from its input."""
        return upstream.T @ x

    def decode(self, x: Tensor, *tensors: Tensor) -> Tensor:
        """One layer's output for an input that `is_decoding`."""
        return Fused.apply(x, self, *tensors)[0]

    def forward(self, x: Tensor, down: Tensor, drawn: Tensor | None) -> Tensor:
        if drawn is None:
            return F.linear(x, down)
        return _joined([F.linear(x * mask, own) for mask, own in zip(drawn, down.chunk(len(drawn)), strict=True)], 1)

    def backward(self, x: Tensor, down: Tensor, drawn: Tensor | None, upstream: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of `x` and of `down`."""
        if drawn is None:
            return upstream @ down, self.outer(upstream, x)
        to_x = torch.zeros_like(x)
        to_downs = []
        for mask, own, own_upstream in zip(drawn, down.chunk(len(drawn)), upstream.chunk(len(drawn), 1), strict=True):
            to_x.addcmul_(own_upstream @ own, mask)
            to_downs.append(own_upstream.T @ (x * mask))
        return to_x, _joined(to_downs, 0)


def plain(x: Tensor, projection: Projection, *tensors: Tensor) -> tuple[Tensor, ...]:
    """The plain form of `Fused`, which draws the same masks under the same seed."""
    layers = list(zip(*(tensors[index::4] for index in range(4)), strict=True))
    drawn = projection.draw(x, len(layers))
    inputs = [x] * len(layers) if drawn is None else x * projection.masks(x, drawn)
    return tuple(
        F.linear(x, dense(weight), bias) + projection.scale * kept @ down.T @ up.T
        for kept, (weight, bias, down, up) in zip(inputs, layers, strict=True)
    )


class Fused(torch.autograd.Function):
    """Writes the LoRA matmul first, and accumulates the frozen matmul onto it, which makes the addition free."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, projection: Projection, *tensors: Tensor) -> Any:
        weights, biases, downs, ups = (tensors[index::4] for index in range(4))
        down = _joined(downs, 0).to(x.dtype)
        ups = tuple(up.to(x.dtype) for up in ups)
        drawn = projection.draw(x, len(downs))
        low = projection.forward(x, down, drawn).mul_(projection.scale)
        ctx.projection = projection
        frozen.save(ctx, x, down, drawn, low, *weights, *ups)
        layers = zip(low.chunk(len(ups), 1), ups, biases, weights, strict=True)
        return tuple(F.linear(own_low, up, bias).addmm_(x, dense(weight).T) for own_low, up, bias, weight in layers)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        x, down, drawn, low, *matrices = frozen.saved(ctx)
        count = len(upstreams)
        to_low = _joined(list(map(torch.mm, upstreams, matrices[count:])), 1).mul_(ctx.projection.scale)
        to_x, to_down = ctx.projection.backward(x, down, drawn, to_low)
        to_tensors: list[Tensor | None] = []
        layers = zip(upstreams, matrices[:count], to_down.chunk(count), low.chunk(count, 1), strict=True)
        for upstream, weight, own_to_down, own_low in layers:
            if ctx.needs_input_grad[0]:
                to_x.addmm_(upstream, dense(weight))
            to_tensors += [None, None, own_to_down, ctx.projection.outer(upstream, own_low)]
        return to_x if ctx.needs_input_grad[0] else None, None, *to_tensors


def _joined(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return torch.cat(list(tensors), dim) if len(tensors) > 1 else tensors[0]

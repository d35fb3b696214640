"""A frozen weight as the fused kernels take it: a tensor, or a 4-bit matrix that is dequantised for each matmul."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

KEPT = "sweeper_kept"  # the attribute of a `QuantState` that holds its `Kept`


@dataclass
class Kept:
    """A dequantised matrix that stays, with a checksum of the packed values behind each part of it."""

    matrix: Tensor | None = None  # until its first use
    checksums: Tensor | None = None


@dataclass(frozen=True)
class Quantized:
    """bitsandbytes' packed values, and the `QuantState` that gives their scales, shape and dtype."""

    packed: Tensor
    state: Any

    @property
    def dtype(self) -> torch.dtype:
        return self.state.dtype

    def dense(self) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(self.packed, self.state)

    def for_backward(self) -> "Weight":
        return self


Weight = Tensor | Quantized


def dense(weight: Weight) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.dense()


def save(ctx: Any, *items: Weight | None) -> None:
    """`save_for_backward`, for 4-bit weights too, which stay packed."""
    ctx.quantized = {index: item.for_backward() for index, item in enumerate(items) if isinstance(item, Quantized)}
    ctx.save_for_backward(*(None if isinstance(item, Quantized) else item for item in items))


def saved(ctx: Any) -> list[Any]:
    return [ctx.quantized.get(index, tensor) for index, tensor in enumerate(ctx.saved_tensors)]

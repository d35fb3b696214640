"""A trainable linear layer under autocast, without autocast's 16-bit copy of its weight.

Autocast keeps that copy from the forward to the backward pass: over all layers, a second copy of the model.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary


def plain(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A subclass of tensors sees this as one operation, as it does `F.linear`."""
    if type(x) is not Tensor and has_torch_function_unary(x):
        return handle_torch_function(linear, (x,), x, weight, bias)
    return Linear.apply(x, weight, bias)


class Linear(torch.autograd.Function):
    """Casts the weight to the dtype of `x` in each pass. On a GPU, its gradient is never rounded to that."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return plain(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, _, for_bias = ctx.needs_input_grad
        rows = upstream.reshape(-1, len(weight))
        wide: Any = {"out_dtype": weight.dtype} if x.is_cuda and x.dtype is not weight.dtype else {}
        to_weight = torch.mm(rows.T, x.reshape(-1, weight.shape[1]), **wide)
        to_bias = rows.sum(0, dtype=weight.dtype) if for_bias else None
        return upstream @ weight.to(x.dtype) if for_x else None, to_weight, to_bias

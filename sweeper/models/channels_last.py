"""Convolutions in the layout that cuDNN computes in. The weights keep theirs, since they are the user's."""

from collections.abc import Callable
from functools import update_wrapper
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from sweeper.errors import Unsupported


def compute_channels_last(model: Any) -> int:
    """Returns the number of convolutions. What lies between them keeps the layout by itself."""
    convolutions = [module for module in model.modules() if type(module) in (nn.Conv2d, nn.ConvTranspose2d)]
    if not all(module.weight.is_contiguous() for module in convolutions):
        raise Unsupported("the script has chosen its convolutions' layout itself")
    for module in convolutions:
        module.forward = _on_channels_last(module.forward)
    model.forward = _in_the_callers_layout(model.forward)
    return len(convolutions)


def _on_channels_last(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def convolve(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return forward(x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x, *args, **kwargs)

    return convolve


def _in_the_callers_layout(forward: Callable[..., Any]) -> Callable[..., Any]:
    """The script may take a `view` of an output, or draw noise like it."""

    def call(*args: Any, **kwargs: Any) -> Any:
        outputs = forward(*args, **kwargs)
        if not any(isinstance(each, Tensor) and each.ndim == 4 for each in tree_leaves(outputs)):
            return outputs
        return tree_map_only(Tensor, Tensor.contiguous, outputs)

    return update_wrapper(call, forward, updated=())

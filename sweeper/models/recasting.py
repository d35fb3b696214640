"""Trainable linear layers that keep no 16-bit copy of their weights under autocast."""

from functools import partial

import torch
from torch import Tensor, nn

from sweeper.kernels import recast

STOCK_FORWARD = nn.Linear.forward


def recast_on_use(model: nn.Module) -> int:
    """Change the plain linear layers that train in fp32, other than LoRA's small ones. Returns their number."""
    layers = [module for name, module in model.named_modules() if _trains_in_fp32(module) and ".lora_" not in name]
    layers = [layer for layer in layers if "forward" not in vars(layer)]
    for layer in layers:
        layer.forward = partial(_forward, layer)
    return len(layers)


def _trains_in_fp32(module: nn.Module) -> bool:
    weight = module._parameters.get("weight")
    is_plain = type(module).forward is STOCK_FORWARD and weight is not None
    return is_plain and weight.requires_grad and weight.dtype is torch.float32  # type: ignore[union-attr]


def _forward(layer: nn.Linear, x: Tensor) -> Tensor:
    """Without autocast it runs the same code in fp32, so that a twin checks it."""
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
    if not _trains_in_fp32(layer) or x.dtype not in (dtype, torch.float32):
        return type(layer).forward(layer, x)
    return recast.linear(x.to(dtype), layer.weight, layer.bias)

"""precision=fp8: the layers' matrix products in 8 bits, through torchao."""

from dataclasses import replace

import torch
from torch import nn

from sweeper.errors import Unsupported
from sweeper.workloads.model import is_router

ALIGNMENT = 16  # of both of a weight's sides


def apply(layers: list[nn.Module]) -> str:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    def takes(module: nn.Module, name: str) -> bool:
        linear = isinstance(module, nn.Linear) and "lora_" not in name and not is_router(module)
        return linear and not any(side % ALIGNMENT for side in module.weight.shape)  # type: ignore[union-attr]

    if torch.cuda.get_device_capability() < (8, 9):
        raise Unsupported("this GPU has no fp8 arithmetic")
    if not (count := sum(takes(module, name) for layer in layers for name, module in layer.named_modules())):
        raise Unsupported(f"no linear layer has sides that are multiples of {ALIGNMENT}")
    config = replace(Float8LinearConfig.from_recipe_name("rowwise_with_gw_hp"), pad_inner_dim=True)
    for layer in layers:
        convert_to_float8_training(layer, config=config, module_filter_fn=takes)
    return f"precision: {count} linear layers compute in fp8"

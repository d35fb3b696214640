"""Recognising the parts of a transformers model."""

from typing import Any

from torch import nn

from sweeper.errors import Unsupported


def decoder_layers(model: Any) -> list[nn.Module]:
    depth = model.config.get_text_config().num_hidden_layers
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == depth:
            return list(module)
    raise Unsupported(f"the model has no list of its {depth} layers")


def has_linear_attention(model: Any) -> bool:
    return "linear_attention" in (getattr(model.config.get_text_config(), "layer_types", None) or ())


def expert_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The mixture-of-experts blocks, each holding a router and its experts, by name."""
    return {name: block for name, block in model.named_modules() if "experts" in block._modules}


def is_router(module: nn.Module) -> bool:
    """Whether this is a router that subclasses Linear. It returns its choices, so it cannot be wrapped or replaced."""
    return isinstance(module, nn.Linear) and type(module).__name__.endswith("Router")


def checkpoints_itself(model: Any) -> bool:
    """Whether transformers' own checkpointing is on. The property was renamed within 5.x."""
    renamed = hasattr(type(model), "is_activation_checkpointing")
    return model.is_activation_checkpointing if renamed else model.is_gradient_checkpointing

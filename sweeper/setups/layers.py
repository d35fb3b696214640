"""Finding a model's repeated layers."""

from typing import Any

from torch import nn

from sweeper.errors import Unsupported


def decoder_layers(model: Any) -> list[nn.Module]:
    depth = model.config.get_text_config().num_hidden_layers
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == depth:
            return list(module)
    raise Unsupported(f"the model has no list of its {depth} layers")


def checkpoints_itself(model: Any) -> bool:
    """Whether transformers' own checkpointing is on. Its name changed within 5.x."""
    return (
        model.is_activation_checkpointing
        if hasattr(model, "is_activation_checkpointing")
        else model.is_gradient_checkpointing
    )

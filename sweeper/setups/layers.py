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

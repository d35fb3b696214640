"""The text tower of a multimodal model."""

from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)


def auto_class(config: Any) -> Any:
    """The class that builds a model of this config. `AutoModelForCausalLM` can load only some multimodal ones."""
    known = all(type(each) in MODEL_FOR_CAUSAL_LM_MAPPING for each in (config, getattr(config, "text_config", config)))
    multimodal = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if multimodal and not known else AutoModelForCausalLM


def text_tower(model: Any) -> Any:
    """The model without its other towers and their projectors, to which text would give no gradient."""
    text = getattr(model.config, "text_config", None)
    if text is None:
        _drop_encoders(model)
        return model
    decoder = model.get_decoder()
    head = model.get_output_embeddings()
    if type(text) in MODEL_FOR_CAUSAL_LM_MAPPING:
        with torch.device("meta"):
            tower = AutoModelForCausalLM.from_config(text)
        if type(tower.base_model) is type(decoder):
            setattr(tower, tower.base_model_prefix, decoder)
            tower.set_output_embeddings(head)
            return tower
    _prune(model, {decoder, head})  # transformers has no causal LM for this decoder, so its own class stays
    return model


def _drop_encoders(model: Any) -> None:
    """Remove the image and audio encoders of a model that keeps them inside its decoder."""
    for module in list(model.modules()):
        for name, child in list(module.named_children()):
            if "text" not in getattr(child, "input_modalities", "text") and child.config is not model.config:
                setattr(module, name, None)


def _prune(module: nn.Module, kept: set[nn.Module]) -> None:
    for name, child in list(module.named_children()):
        if kept.isdisjoint(child.modules()):
            setattr(module, name, None)
        elif child not in kept:
            _prune(child, kept)

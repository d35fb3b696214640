"""Recognising the parts of a transformers model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from sweeper.errors import Unsupported
from sweeper.kernels import varlen
from sweeper.libraries import package_of
from sweeper.models.traversal import modules_of


def backbone(model: Any) -> Any:
    """The model without its head. Asked directly, some models would return a head that is called `decoder`."""
    return model.base_model.get_decoder() if hasattr(model, "get_decoder") else model


def reads_tokens(model: nn.Module) -> bool:
    """Whether it is a transformers model of text. Any other gets only the options that need to know nothing of it."""
    return getattr(model, "main_input_name", None) == "input_ids"


def has_other_towers(model: Any) -> bool:
    """Whether its backbone is only the text tower of a multimodal model."""
    return model.config.get_text_config() is not model.config


@torch.no_grad()
def run_backbone(model: Any, ids: Tensor, **inputs: Any) -> Tensor:
    """The last hidden states of one row of tokens, without dropout. The model's mode and the RNG stay as they were."""
    device = ids.device
    with in_eval_mode(model), torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        return backbone(model)(input_ids=ids[None], use_cache=False, **inputs)[0][0].float()


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False  # `eval()` would also swap Hub kernels
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def decoder_layers(model: Any) -> list[nn.Module]:
    depth = model.config.get_text_config().num_hidden_layers
    by_nesting = sorted(backbone(model).named_modules(), key=lambda named: named[0].count("."))
    for _, module in by_nesting:  # an image encoder inside the backbone may be just as deep
        if isinstance(module, nn.ModuleList) and len(module) == depth:
            return list(module)
    # Some configs count a layer once for each of its attention blocks, or for each time that it runs.
    layers = [module for _, module in by_nesting if _is_layer(module)]
    if layers:
        return layers
    raise Unsupported(f"the model has no list of its {depth} layers")


def _is_layer(module: nn.Module) -> bool:
    """Whether the module is a layer. It goes by name, so that a user's own task need not wait for transformers."""
    return any(kind.__name__ == "GradientCheckpointingLayer" for kind in type(module).__mro__)


def head_sizes(config: Any) -> tuple[int, int]:
    """The size of a head's keys and of its values, from one layer's config. Zeros for a model without attention."""
    heads = getattr(config, "num_attention_heads", None)
    if not heads:
        return 0, 0
    usual = getattr(config, "head_dim", None) or config.hidden_size // heads
    return getattr(config, "qk_head_dim", None) or usual, getattr(config, "v_head_dim", None) or usual


def layer_configs(config: Any) -> list[Any]:
    """Each layer's config. Older releases of transformers have one for all."""
    return list(getattr(config, "per_layer_config", None) or [config] * config.num_hidden_layers)


def rope_settings(config: Any) -> dict[str, Any]:
    """RoPE's settings, which are empty for a model without it. transformers 4 has them under three names."""
    if hasattr(config, "rope_parameters"):
        return config.rope_parameters or {}
    if not getattr(config, "rope_theta", None):
        return {}
    scaling = getattr(config, "rope_scaling", None) or {}
    original = getattr(config, "original_max_position_embeddings", None) or config.max_position_embeddings
    return {"rope_type": scaling.get("type"), "original_max_position_embeddings": original} | scaling


def fits_flash(model: Any) -> bool:
    """Whether flash attention takes the heads of every layer."""
    return all(varlen.flash_takes(*head_sizes(layer)) for layer in layer_configs(model.config.get_text_config()))


def rope_switch(model: Any) -> int | None:
    """The length above which RoPE takes other frequencies, as LongRoPE and dynamic scaling do. None if it never does.

    A batch's longest example decides for all, so examples of at most this length must not share one with longer ones.
    """
    config = model.config.get_text_config()
    stated = rope_settings(config)
    for rope in [stated, *(each for each in stated.values() if isinstance(each, dict))]:  # or one per kind of layer
        if rope.get("rope_type") == "longrope":
            return rope["original_max_position_embeddings"]
        if rope.get("rope_type") == "dynamic":
            return config.max_position_embeddings
    return None


def expert_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The mixture-of-experts blocks, each holding a router and its experts, by name."""
    blocks = {name: block for name, block in model.named_modules() if {"experts", "router"} & block._modules.keys()}
    return {name: block for name, block in blocks.items() if name.rpartition(".")[0] not in blocks}


def is_router(module: nn.Module) -> bool:
    """Whether this is a router that subclasses Linear. It returns its choices, so it cannot be wrapped or replaced."""
    return isinstance(module, nn.Linear) and type(module).__name__.endswith("Router")


def drop_hub_kernels(model: Any) -> None:
    """Return to transformers' own layers. With Hub kernels, each `train()` or `eval()` resets the layers' `forward`."""
    if getattr(model, "use_kernels", False):
        model.use_kernels = False


def asks_for_input_gradient(hook: object) -> bool:
    """Whether it is the hook that transformers adds to the embeddings whenever its checkpointing is switched on."""
    return package_of(hook) in ("transformers", "peft") and "make_inputs_require_grad" in getattr(hook, "__name__", "")


def drop_input_gradients(model: nn.Module) -> None:
    """Remove the hooks that ask for the inputs' gradients, which only reentrant checkpointing needs.

    They cost a frozen vision tower a whole backward pass.
    """
    for module in model.modules():
        for key in [key for key, hook in module._forward_hooks.items() if asks_for_input_gradient(hook)]:
            del module._forward_hooks[key]


def checkpoints_itself(model: nn.Module) -> bool:
    """Whether transformers' own checkpointing is on. Its property for that is too slow to ask at every call."""
    return any(vars(module).get("gradient_checkpointing") for module in modules_of(model))


def switch_own_checkpointing(model: Any, on: bool) -> None:
    """Switch transformers' own checkpointing, under whichever name it has."""
    name = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"
    if on:
        getattr(model, f"{name}_checkpointing_enable")({"use_reentrant": False})
    else:
        getattr(model, f"{name}_checkpointing_disable")()

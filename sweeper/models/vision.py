"""A vision-language model in packed rows: its text tower's inputs as one value per token, and a quick vision tower."""

import inspect
from collections.abc import Callable
from functools import partial, update_wrapper
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import AttentionInterface

from sweeper.kernels import varlen
from sweeper.kernels.checks import relative_error
from sweeper.models.attention import lacks_flash

POSITIONS = "sweeper_positions"  # (rows, tokens, axes): each token's place in time, height and width
FEATURES = "sweeper_features"  # (rows, tokens, layers, hidden): what the first layers add to an image's tokens
IMPLEMENTATION = "sweeper_flash_images"  # transformers gives the images' bounds to any that has "flash" in its name


def per_token_inputs(inputs: dict[str, Any]) -> dict[str, Any]:
    """A text tower's inputs, in a form that can be packed. `accept_per_token_inputs` makes it take them."""
    inputs = dict(inputs)
    positions = inputs.get("position_ids")
    if isinstance(positions, Tensor) and positions.ndim == 3:
        inputs[POSITIONS] = inputs.pop("position_ids").permute(1, 2, 0)
        if len(positions) == 4:  # the first axis counts the tokens, and so marks the examples
            inputs["position_ids"] = positions[0]
    if {"visual_pos_masks", "deepstack_visual_embeds"} <= inputs.keys():
        is_image = inputs.pop("visual_pos_masks")
        features = torch.stack(list(inputs.pop("deepstack_visual_embeds")), 1)
        zeros = features.new_zeros(*is_image.shape, *features.shape[1:])
        inputs[FEATURES] = zeros.masked_scatter(is_image[..., None, None], features)
    return inputs


def accept_per_token_inputs(tower: Any) -> None:
    tower.forward = update_wrapper(partial(_with_own_inputs, tower.forward), tower.forward, updated=())
    if hasattr(tower, "_deepstack_process"):
        tower._deepstack_process = partial(_add_features, tower._deepstack_process)


def _with_own_inputs(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if POSITIONS in kwargs:
        kwargs["position_ids"] = kwargs.pop(POSITIONS).permute(2, 0, 1)
    if FEATURES in kwargs:
        kwargs["deepstack_visual_embeds"] = kwargs.pop(FEATURES).unbind(2)
    return forward(*args, **kwargs)


def _add_features(own: Callable[..., Tensor], hidden: Tensor, is_image: Tensor | None, features: Tensor) -> Tensor:
    """Indexing by a mask would wait for the GPU, which no graph can."""
    return hidden + features.to(hidden.dtype) if is_image is None else own(hidden, is_image, features)


def speed_up_towers(model: Any, dtype: torch.dtype, device: torch.device, tolerance: float) -> list[str]:
    """Spare the vision tower its waits for the GPU, and its calls for each image. Returns the proofs."""
    proofs = []
    if hasattr(model.base_model, "get_rope_index"):
        model.base_model.get_rope_index = partial(_on_host, model.base_model.get_rope_index)
    for module in model.modules():
        if type(module) is nn.Conv3d and not any(module.padding) and module.groups == 1:
            vars(module)["forward"] = partial(_as_matmul, module, module.forward)
    layers: list[Any] = [module for module in model.modules() if _attends_within_images(module)]
    if layers and _is_accurate(layers[0].head_dim, dtype, device, tolerance):
        for layer in layers:
            layer.config._attn_implementation = IMPLEMENTATION
        proofs.append(f"attention: {len(layers)} layers of the vision tower take all images in one call")
    return proofs


def _on_host(function: Callable[..., Any], ids: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """It walks the images one by one, and would wait for the GPU a dozen times for each."""
    args, kwargs = tree_map_only(Tensor, Tensor.cpu, ((ids, *args), kwargs))
    return tree_map_only(Tensor, lambda each: each.to(ids.device), function(*args, **kwargs))


def _as_matmul(conv: nn.Conv3d, own: Callable[[Tensor], Tensor], patches: Tensor) -> Tensor:
    """A kernel as large as its input, for which cuDNN would plan anew at each number of patches."""
    if patches.shape[2:] != conv.kernel_size:
        return own(patches)
    return F.linear(patches.flatten(1), conv.weight.flatten(1), conv.bias)[..., None, None, None]


def _attends_within_images(module: nn.Module) -> bool:
    is_vision = type(module).__name__.endswith("VisionAttention") and {"config", "head_dim"} <= vars(module).keys()
    return is_vision and "cu_seqlens" in inspect.signature(module.forward).parameters


def _is_accurate(size: int, dtype: torch.dtype, device: torch.device, tolerance: float) -> bool:
    """Flash has no fp32 form for a twin to run, so it is compared with the plain form here."""
    generator = torch.Generator(device).manual_seed(0)
    heads = torch.randn(3, 200, 2, size, generator=generator, device=device).to(dtype)
    if not _takes_flash(heads[0]):
        return True
    attend = partial(_attend, torch.tensor([0, 67, 200], dtype=torch.int32, device=device), 133, size**-0.5, 0.0)
    with torch.enable_grad():
        return relative_error(attend, attend, heads.unbind()) <= tolerance


def _takes_flash(query: Tensor) -> bool:
    size = query.shape[-1]
    return (
        query.is_cuda and not lacks_flash(query.device, query.dtype) and size <= 128 and varlen.flash_takes(size, size)
    )


def _attend(offsets: Tensor, longest: int, scale: float, dropout: float, *qkv: Tensor) -> Tensor:
    """Attend within each image, without a mask. The tensors are (patches, heads, head size)."""
    if _takes_flash(qkv[0]):
        bounds = offsets, offsets, longest, longest
        return varlen.aten._flash_attention_forward(*qkv, *bounds, dropout, False, False, scale=scale)[0]
    attended = []
    for start, end in pairwise(offsets.tolist()):
        query, key, value = (varlen.heads_first(each[start:end]) for each in qkv)
        attended.append(F.scaled_dot_product_attention(query, key, value, dropout_p=dropout, scale=scale))
    return torch.cat(list(map(varlen.tokens_first, attended)))


def _forward(module: Any, *heads: Tensor, scaling: float, dropout: float, **kwargs: Any) -> tuple[Tensor, None]:
    qkv = [varlen.tokens_first(each).to(heads[2].dtype) for each in heads]
    return _attend(kwargs["cu_seq_lens_q"].int(), int(kwargs["max_length_q"]), scaling, dropout, *qkv)[None], None


AttentionInterface.register(IMPLEMENTATION, _forward)

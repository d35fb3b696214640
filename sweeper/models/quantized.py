"""Frozen layers in bitsandbytes' 4 bits: making them, and choosing how they compute.

Such a layer's weight is its dequantised matrix, in fp32. A setup rounds that to its dtype, as it does any other weight.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sweeper.errors import BadInput
from sweeper.kernels.frozen import Quantized, dense


def is_packed(weight: Tensor) -> bool:
    return getattr(weight, "quant_state", None) is not None


def is_castable(weight: Tensor) -> bool:
    """4-bit values can be stored under a float dtype, which a cast would destroy."""
    return weight.is_floating_point() and not is_packed(weight)


def elements(weight: Any) -> int:
    return (weight.quant_state.shape if is_packed(weight) else weight.shape).numel()


def layers_of(model: nn.Module) -> list[Any]:
    weights = ((module, module._parameters.get("weight")) for module in model.modules())
    return [module for module, weight in weights if weight is not None and is_packed(weight)]


def weight_of(layer: Any) -> Quantized:
    weight = layer._parameters["weight"]
    return Quantized(weight, weight.quant_state)


def quantize(model: Any, kind: str, double: bool, device: torch.device) -> None:
    """Quantise the layers that transformers' `load_in_4bit` does, each as it moves to the device."""
    from bitsandbytes.nn import Params4bit
    from transformers import BitsAndBytesConfig
    from transformers.integrations import replace_with_bnb_linear
    from transformers.quantizers import HfQuantizer

    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=double)
    originals = dict(model.named_modules())
    left_whole = HfQuantizer.get_modules_to_not_convert(model, None, model._keep_in_fp32_modules)
    replace_with_bnb_linear(model, left_whole, config)
    for name, layer in model.named_modules():
        original = originals.pop(name)
        if original is not layer:
            matrix = original.weight.data if isinstance(original, nn.Linear) else original.weight.data.T  # a Conv1D's
            layer.weight = Params4bit(matrix, **vars(layer.weight)).to(device)
            layer.bias = original.bias
            del original.weight
    model.is_loaded_in_4bit = True  # by which PEFT chooses its layers


def forbid_repacking(model: nn.Module) -> None:
    """Keep the layers in the layout that can be trained through.

    On a CPU with AVX-512 BF16, a layer's first pass in eval mode moves it to another for good, which has no gradient.
    """
    for layer in layers_of(model):
        if getattr(weight_of(layer).state, "packing_format_for_cpu", False):
            raise BadInput(
                "The model has run in eval mode on this CPU, so bitsandbytes has repacked its 4-bit weights for "
                "inference, and no gradient passes through them. Load it again before training."
            )
        layer.support_avx512bf16_for_cpu = False


def compute_in(model: nn.Module, dtype: torch.dtype) -> Callable[[], None]:
    """Make the 4-bit layers dequantise to this dtype, and multiply in it. Returns the function that undoes it.

    bitsandbytes keeps one dtype for the forward pass and another for the backward pass, so both are set.
    """
    wanted: list[tuple[Any, str, Any]] = []
    for layer in layers_of(model):
        own = (
            {"dtype": dtype}
            if isinstance(layer, nn.Embedding)
            else {"compute_dtype": dtype, "compute_type_is_set": True}
        )
        wanted += [(weight_of(layer).state, "dtype", dtype), *((layer, *item) for item in own.items())]
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in wanted]

    def put(settings: list[tuple[Any, str, Any]]) -> None:
        for setting in settings:
            setattr(*setting)

    put(wanted)
    return partial(put, before)


def use_plain_matmuls(model: nn.Module) -> None:
    """Make the reference multiply by the dequantised matrix with torch's own kernel, not bitsandbytes'."""
    for layer in layers_of(model):
        layer.forward = partial(_plain, layer)


def _plain(layer: Any, x: Tensor) -> Tensor:
    return F.linear(x, dense(weight_of(layer)), layer.bias)

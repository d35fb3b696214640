"""Which of the known forms a model's part has. Families are made of few: Gemma's norm is also Qwen3.5's."""

import inspect
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import activations

from sweeper.models.rebinding import as_function
from sweeper.models.recognition import computes_as, is_ligers, same_code

LLAMAS_NORM = "llama.LlamaRMSNorm"
GEMMAS_NORM = "gemma3.Gemma3RMSNorm"
LAYERS = "llama.LlamaDecoderLayer", "mistral.MistralDecoderLayer", "mixtral.MixtralDecoderLayer"
MERGED = "phi3.Phi3Attention"
GATED = "qwen3_5.Qwen3_5Attention"
WITHOUT_NORMS = "llama.LlamaAttention", "mistral.MistralAttention", "qwen2.Qwen2Attention", MERGED
WITH_NORMS = "qwen3.Qwen3Attention", "gemma3.Gemma3Attention", GATED
ROPES = "llama.apply_rotary_pos_emb", "phi3.apply_rotary_pos_emb", "qwen3_5.apply_rotary_pos_emb"
SLOW_TO_IMPORT = ("qwen3_5",)  # it imports fla, so only its own models are compared with it
MLPS = {  # the names of the activation, and of the projections
    "llama.LlamaMLP": ("act_fn", ("gate_proj", "up_proj", "down_proj")),
    "phi3.Phi3MLP": ("activation_fn", ("gate_up_proj", "down_proj")),
}


@dataclass
class GatedMlp:
    activation: nn.Module
    names: tuple[str, ...]
    projections: list[Any]
    is_gelu: bool


def is_norm(module: Any) -> bool:
    if _is_one_of(module, GEMMAS_NORM):
        return "_norm" not in vars(module) and same_code(
            type(module)._norm, *(each._norm for each in _known(GEMMAS_NORM))
        )
    return _is_one_of(module, LLAMAS_NORM)


def eps_and_offset(norm: Any) -> tuple[float, float]:
    return (norm.eps, 1.0) if _has_code_of(type(norm), GEMMAS_NORM) else (norm.variance_epsilon, 0.0)


def is_llamas_layer(module: Any) -> bool:
    return _is_one_of(module, *LAYERS) and is_norm(module.input_layernorm) and is_norm(module.post_attention_layernorm)


def is_attention(module: Any) -> bool:
    if _is_one_of(module, *WITH_NORMS):
        return _has_known_rope(module) and is_norm(module.q_norm) and is_norm(module.k_norm)
    return _is_one_of(module, *WITHOUT_NORMS) and _has_known_rope(module) and not hasattr(module, "q_norm")


def is_gated(attention: Any) -> bool:
    return _has_code_of(type(attention), GATED)


def heads_of(attention: Any, x: Tensor) -> tuple[list[Tensor], Tensor | None]:
    """The queries, keys and values as (tokens, heads, head size), and the gate of the output if there is one."""
    tokens = x.shape[:2].numel()
    size = attention.head_dim
    if _has_code_of(type(attention), MERGED):
        counts = attention.config.num_attention_heads, attention.num_key_value_heads, attention.num_key_value_heads
        return list(attention.qkv_proj(x).view(tokens, -1, size).split(counts, 1)), None
    query = attention.q_proj(x).view(tokens, -1, size)
    gate = None
    if is_gated(attention):
        query, gate = query.view(tokens, -1, 2 * size).chunk(2, -1)
    return [query, *(each(x).view(tokens, -1, size) for each in (attention.k_proj, attention.v_proj))], gate


def gated_mlp(module: Any) -> GatedMlp | None:
    for kind, (name, projections) in MLPS.items():
        if _is_one_of(module, kind) and (_is_silu(activation := getattr(module, name)) or _is_gelu(activation)):
            return GatedMlp(
                activation, projections, [module._modules[each] for each in projections], _is_gelu(activation)
            )
    return None


def is_experts(module: Any) -> bool:
    return _is_one_of(module, "mixtral.MixtralExperts") and _is_silu(module.act_fn)


def _is_silu(module: Any) -> bool:
    return type(module) in (nn.SiLU, activations.SiLUActivation) and "forward" not in vars(module)


def _is_gelu(module: Any) -> bool:
    """Whether the module is GELU in its tanh form."""
    act = getattr(module, "act", None)
    is_torchs = isinstance(act, partial) and (act.func, act.args, act.keywords) == (F.gelu, (), {"approximate": "tanh"})
    return is_torchs and type(module) is getattr(activations, "GELUTanh", None) and "forward" not in vars(module)


def _has_known_rope(module: Any) -> bool:
    """Whether the module's class calls a known RoPE function.

    Liger's replacement on the instance stands for that one.
    """
    of_class, own = (inspect.unwrap(each).__globals__ for each in (type(module).forward, module.forward.__func__))
    function = as_function(of_class["apply_rotary_pos_emb"])
    return (
        same_code(function, *_known(*ROPES))
        and same_code(inspect.unwrap(function).__globals__["rotate_half"], *_known("llama.rotate_half"))
        and (own is of_class or is_ligers(own["apply_rotary_pos_emb"]))
    )


def _is_one_of(module: Any, *names: str) -> bool:
    return _has_code_of(type(module), *names) and computes_as(module, *_known(*names))


def _has_code_of(kind: Any, *names: str) -> bool:
    return _is_known_forward(kind.forward, names)


@cache
def _is_known_forward(forward: Any, names: tuple[str, ...]) -> bool:
    return same_code(forward, *(each.forward for each in _known(*names)))


def _known(*names: str) -> list[Any]:
    """The known classes and functions that the installed transformers has."""
    found = []
    for family, _, name in (each.partition(".") for each in names):
        module = f"transformers.models.{family}.modeling_{family}"
        if family not in SLOW_TO_IMPORT or module in sys.modules:
            with suppress(AttributeError):
                found.append(getattr(import_module(module), name))
    return found

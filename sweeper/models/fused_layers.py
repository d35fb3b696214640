"""Our Triton kernels in the parts of a model that compute as Llama's, Mistral's, Qwen's or Mixtral's do.

Each part keeps its own forward pass for the calls that its kernel does not cover, such as generating with a cache.
"""

import inspect
from collections import Counter
from functools import update_wrapper
from typing import Any, cast

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.models.llama import modeling_llama as llama
from transformers.models.mistral.modeling_mistral import MistralAttention, MistralDecoderLayer
from transformers.models.mixtral import modeling_mixtral as mixtral
from transformers.models.qwen2.modeling_qwen2 import Qwen2Attention
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention

from sweeper.kernels.triton import experts, mlp, norm, rope
from sweeper.kernels.triton.dropout import HashedProjection
from sweeper.kernels.varlen import BOUNDS
from sweeper.models.attention import VARLEN
from sweeper.models.lora import FusedLinear, joint_operands, sole_adapter
from sweeper.models.rebinding import as_function
from sweeper.models.recognition import Bypassed, computes_as, is_ligers, same_code


def install(model: nn.Module) -> Counter[str]:
    """Replace the forward pass of every part that is recognised. Returns a live count of their calls in training."""
    calls: Counter[str] = Counter()
    found = [(kind, module) for module in model.modules() for kind in PARTS if kind.recognises(module)]
    for kind, module in reversed(found):  # from the inside out, since a part notes the forward of those that it skips
        module.forward, calls[kind.name] = kind(module, calls), 0
    return calls


class Part:
    """A module's forward pass through a fused kernel."""

    name: str

    def __init__(self, module: Any, calls: Counter[str]) -> None:
        self.module, self.own_forward, self.calls = module, module.forward, calls
        self.bypassed = Bypassed(self.skipped_modules())
        update_wrapper(self, module.forward, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output = self.fused(*args, **kwargs) if self.bypassed.unchanged() else None
        if output is None:
            return self.own_forward(*args, **kwargs)
        self.calls[self.name] += torch.is_grad_enabled()
        return output

    @staticmethod
    def recognises(module: Any) -> bool:
        raise NotImplementedError

    def skipped_modules(self) -> list[Any]:
        raise NotImplementedError

    def fused(self, *args: Any, **kwargs: Any) -> Any:
        """The output, or None if the kernel does not cover this call."""
        raise NotImplementedError


class Layer(Part):
    name = "norms with their residual sums"

    @staticmethod
    def recognises(module: Any) -> bool:
        return computes_as(module, llama.LlamaDecoderLayer, MistralDecoderLayer, mixtral.MixtralDecoderLayer) and all(
            map(_is_norm, (module.input_layernorm, module.post_attention_layernorm))
        )

    def skipped_modules(self) -> list[Any]:
        return [self.module.input_layernorm, self.module.post_attention_layernorm]

    def fused(self, *args: Any, **kwargs: Any) -> Tensor | None:
        layer, (first, second) = self.module, self.skipped_modules()
        if len(args) != 1 or "attention_mask" not in kwargs or kwargs.get("use_cache"):
            return None
        stream, normed = norm.Fused.apply(args[0], None, first.weight, first.variance_epsilon)
        attended, _ = layer.self_attn(hidden_states=normed, **kwargs)
        stream, normed = norm.Fused.apply(stream, attended, second.weight, second.variance_epsilon)
        return stream + layer.mlp(normed)


class Attention(Part):
    name = "RoPE with the heads' norms"

    @staticmethod
    def recognises(module: Any) -> bool:
        if computes_as(module, Qwen3Attention):
            return _has_llamas_rope(module) and all(map(_is_norm, (module.q_norm, module.k_norm)))
        without_norms = computes_as(module, llama.LlamaAttention, MistralAttention, Qwen2Attention)
        return without_norms and _has_llamas_rope(module) and not hasattr(module, "q_norm")

    def skipped_modules(self) -> list[Any]:
        return [self.module.q_norm, self.module.k_norm] if hasattr(self.module, "q_norm") else []

    def fused(self, *args: Any, **kwargs: Any) -> tuple[Tensor, None] | None:
        module, norms = self.module, self.skipped_modules()
        cached = any(kwargs.get(key) is not None for key in ("past_key_values", "cache"))
        if args or cached or VARLEN not in kwargs:
            return None
        x, (cos, sin), size = kwargs["hidden_states"], kwargs["position_embeddings"], module.head_dim
        if cos.shape[1:] != (x.shape[1], size) or cos.requires_grad:
            return None
        tokens, tables = x.shape[:2].numel(), (cos.flatten(0, 1), sin.flatten(0, 1))
        query, key, value = (each(x).view(tokens, -1, size) for each in (module.q_proj, module.k_proj, module.v_proj))
        query_norm, key_norm = [(each.weight, each.variance_epsilon) for each in norms] or [(None, 0.0)] * 2
        query, key = rope.Fused.apply(query, *tables, *query_norm), rope.Fused.apply(key, *tables, *key_norm)
        options = {"scaling": module.scaling, "dropout": module.attention_dropout * module.training}
        output = kwargs[VARLEN].attend(module, kwargs[BOUNDS], [query, key, value], kwargs | options)
        return module.o_proj(output.reshape(*x.shape[:2], -1)), None


class Mlp(Part):
    name = "SwiGLU with LoRA's matmuls"

    @staticmethod
    def recognises(module: Any) -> bool:
        return (
            computes_as(module, llama.LlamaMLP)
            and _is_silu(module.act_fn)
            and all(isinstance(each, FusedLinear) and each.in_place for each in _projections(module))
        )

    def skipped_modules(self) -> list[Any]:
        return [*_projections(self.module), self.module.act_fn]

    def fused(self, *args: Any, **kwargs: Any) -> Tensor | None:
        operands = joint_operands(_projections(self.module), args[0]) if args else None
        if not operands or operands.rank > mlp.LARGEST_RANK or any(bias is not None for bias in operands.tensors[1::4]):
            return None
        output = mlp.fused(operands.rows(args[0]), cast(HashedProjection, operands.projection), *operands.tensors)
        return output.view(*args[0].shape[:-1], -1)


class Experts(Part):
    """Its module is the experts, or one of the wrappers in which PEFT puts LoRA on their matrices."""

    name = "experts as grouped matmuls"

    @staticmethod
    def recognises(module: Any) -> bool:
        *wrappers, base = _wrapped(module)
        return (
            hasattr(mixtral, "MixtralExperts")  # in transformers 4, each expert is a module
            and computes_as(base, mixtral.MixtralExperts)
            and _is_silu(base.act_fn)
            and not any(size % experts.ALIGNMENT for size in base.down_proj.shape[1:])
            and len({each.parameter_name for each in wrappers if "forward" not in vars(each)}) == len(wrappers)
        )

    def skipped_modules(self) -> list[Any]:
        chain = _wrapped(self.module)
        return [*chain[1:], chain[-1].act_fn]

    def fused(self, *args: Any, **kwargs: Any) -> Tensor | None:
        *wrappers, base = _wrapped(self.module)
        if len(args) != 3 or kwargs or not all(map(sole_adapter, wrappers)):
            return None
        x, chosen, shares = args
        adapters = {wrapper.parameter_name: _expert_adapter(wrapper) for wrapper in wrappers}
        matrices = (
            experts.Matrices(getattr(base, key), *adapters.get(key, ())) for key in ("gate_up_proj", "down_proj")
        )
        dtype = torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype
        return experts.fused(x.to(dtype), chosen, shares, *matrices).to(x.dtype)


PARTS = Layer, Attention, Mlp, Experts


def _is_norm(module: Any) -> bool:
    return computes_as(module, llama.LlamaRMSNorm)


def _is_silu(module: Any) -> bool:
    return type(module) in (nn.SiLU, SiLUActivation) and "forward" not in vars(module)


def _has_llamas_rope(module: Any) -> bool:
    """By the function that its class calls. Liger's replacement on the instance stands for that one."""
    of_class, own = (inspect.unwrap(each).__globals__ for each in (type(module).forward, module.forward.__func__))
    function = as_function(of_class["apply_rotary_pos_emb"])
    return (
        same_code(function, llama.apply_rotary_pos_emb)
        and same_code(inspect.unwrap(function).__globals__["rotate_half"], llama.rotate_half)
        and (own is of_class or is_ligers(own["apply_rotary_pos_emb"]))
    )


def _projections(module: Any) -> list[Any]:
    return [module._modules[name] for name in ("gate_proj", "up_proj", "down_proj")]


def _wrapped(module: Any) -> list[Any]:
    """PEFT's wrappers from the outside in, and then the module that they wrap."""
    return [module, *_wrapped(module.base_layer)] if type(module) is ParamWrapper else [module]


def _expert_adapter(wrapper: Any) -> tuple[Tensor, Tensor]:
    """Each expert's A and B. PEFT stores A expert by expert, and B rank by rank."""
    name, count = sole_adapter(wrapper), wrapper.num_experts
    a, b = wrapper.lora_A[name].weight, wrapper.lora_B[name].weight
    return a.unflatten(0, (count, -1)) * wrapper.scaling[name], b.unflatten(1, (-1, count)).permute(2, 0, 1)

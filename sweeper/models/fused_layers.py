"""Our Triton kernels in each part of a model that computes as a known family's does: a norm, an attention, an MLP.

Each part keeps its own forward pass for the calls that its kernel does not cover, such as those with a cache.
"""

from collections import Counter
from functools import update_wrapper
from typing import Any, cast

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn

from sweeper.kernels.lora import is_decoding
from sweeper.kernels.triton import experts, mlp, norm, rope
from sweeper.kernels.triton.dropout import HashedProjection
from sweeper.kernels.varlen import BOUNDS
from sweeper.models import families
from sweeper.models.attention import VARLEN
from sweeper.models.lora import FusedLinear, Operands, joint_operands, sole_adapter, would_narrow
from sweeper.models.recognition import Bypassed

NO_NORM = None, norm.Norm(0.0)


def install(model: nn.Module) -> Counter[str]:
    """Replace the forward pass of every part that is recognised. Returns a live count of their calls in training."""
    calls: Counter[str] = Counter()
    found = [(kind, module) for module in model.modules() for kind in PARTS if kind.recognises(module)]
    for kind, module in reversed(found):  # from the inside out, since a part notes the forward of those that it skips
        module.forward = kind(module, calls)
        calls[kind.name] = 0
    return calls


class Part:
    """A module's forward pass through a fused kernel."""

    name: str

    def __init__(self, module: Any, calls: Counter[str]) -> None:
        self.module = module
        self.own_forward = module.forward
        self.calls = calls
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


class RmsNorm(Part):
    name = "norms"

    @staticmethod
    def recognises(module: Any) -> bool:
        return families.is_norm(module)

    def skipped_modules(self) -> list[Any]:
        return []

    def fused(self, *args: Any, **kwargs: Any) -> Tensor | None:
        if len(args) != 1 or not args[0].numel():
            return None
        weight, numbers = weight_and_numbers(self.module)
        dtype = args[0].dtype if numbers.offset else torch.result_type(args[0], weight)
        return norm.Fused.apply(args[0], None, weight, numbers._replace(dtype=dtype))[1]


class Layer(Part):
    name = "norms with their residual sums"

    @staticmethod
    def recognises(module: Any) -> bool:
        return families.is_llamas_layer(module)

    def skipped_modules(self) -> list[Any]:
        return [self.module.input_layernorm, self.module.post_attention_layernorm]

    def fused(self, *args: Any, **kwargs: Any) -> Tensor | None:
        layer = self.module
        first, second = self.skipped_modules()
        if len(args) != 1 or "attention_mask" not in kwargs or kwargs.get("use_cache"):
            return None
        stream, normed = norm.Fused.apply(args[0], None, *weight_and_numbers(first))
        attended, _ = layer.self_attn(hidden_states=normed, **kwargs)
        stream, normed = norm.Fused.apply(stream, attended, *weight_and_numbers(second))
        return stream + layer.mlp(normed)


class Attention(Part):
    name = "RoPE with the heads' norms"

    @staticmethod
    def recognises(module: Any) -> bool:
        return families.is_attention(module)

    def skipped_modules(self) -> list[Any]:
        return [self.module.q_norm, self.module.k_norm] if hasattr(self.module, "q_norm") else []

    def fused(self, *args: Any, **kwargs: Any) -> tuple[Tensor, None] | None:
        module = self.module
        norms = self.skipped_modules()
        cached = any(kwargs.get(key) is not None for key in ("past_key_values", "cache"))
        if args or cached or VARLEN not in kwargs:
            return None
        x = kwargs["hidden_states"]
        cos, sin = kwargs["position_embeddings"]
        size = module.head_dim
        if cos.shape[1:-1] != x.shape[1:2] or cos.shape[-1] > size or cos.requires_grad:
            return None
        (query, key, value), gate = families.heads_of(module, x)
        query_norm, key_norm = map(weight_and_numbers, norms) if norms else (NO_NORM, NO_NORM)
        tables = cos.flatten(0, 1), sin.flatten(0, 1)
        heads = [_rotated(query, *tables, *query_norm), _rotated(key, *tables, *key_norm), value]
        options = {"scaling": module.scaling, "dropout": module.attention_dropout * module.training}
        output = kwargs[VARLEN].attend(module, kwargs.get(BOUNDS), heads, kwargs | options)
        output = output if gate is None else output * torch.sigmoid(gate)
        return module.o_proj(output.reshape(*x.shape[:2], -1)), None


class Mlp(Part):
    name = "gating with LoRA's matmuls"

    @staticmethod
    def recognises(module: Any) -> bool:
        parts = families.gated_mlp(module)
        return bool(parts and all(isinstance(each, FusedLinear) and each.in_place for each in parts.projections))

    def __init__(self, module: Any, calls: Counter[str]) -> None:
        self.parts = cast(families.GatedMlp, families.gated_mlp(module))
        super().__init__(module, calls)

    def skipped_modules(self) -> list[Any]:
        return [*self.parts.projections, self.parts.activation]

    def fused(self, *args: Any, **kwargs: Any) -> Tensor | None:
        projections = [self.module._modules[name] for name in self.parts.names]
        operands = joint_operands(projections, args[0]) if args and not is_decoding(args[0]) else None
        if not operands or operands.rank > mlp.LARGEST_RANK or any(bias is not None for bias in operands.tensors[1::4]):
            return None
        tensors = operands.tensors if len(projections) == 3 else _gate_and_up_apart(operands)
        if not tensors:
            return None
        projection = cast(HashedProjection, operands.projection)
        output = mlp.fused(operands.rows(args[0]), projection, *tensors, gelu=self.parts.is_gelu)
        return output.view(*args[0].shape[:-1], -1)


class Experts(Part):
    """Fused experts. The module is the experts, or one of the wrappers in which PEFT puts LoRA on their matrices."""

    name = "experts as grouped matmuls"

    @staticmethod
    def recognises(module: Any) -> bool:
        *wrappers, base = _wrapped(module)
        return (
            families.is_experts(base)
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
        dtype = x.dtype
        if torch.is_autocast_enabled(x.device.type):
            dtype = torch.get_autocast_dtype(x.device.type)
        elif would_narrow(dtype, *(a.dtype for a, _ in adapters.values())):
            return None
        return experts.fused(x.to(dtype), chosen, shares, *matrices).to(x.dtype)


PARTS = RmsNorm, Layer, Attention, Mlp, Experts


def weight_and_numbers(module: Any) -> tuple[Tensor, norm.Norm]:
    """The weight and the constants of a norm that `families.is_norm` has recognised."""
    return module.weight, norm.Norm(*families.eps_and_offset(module))


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, numbers: norm.Norm) -> Tensor:
    """Some families rotate only the first part of each head, after the norm of all of it."""
    width = cos.shape[-1]
    if width == x.shape[-1]:
        return rope.Fused.apply(x, cos, sin, weight, numbers)
    if weight is not None:
        x = norm.Fused.apply(x, None, weight, numbers._replace(dtype=x.dtype))[1]
    first, rest = x.split([width, x.shape[-1] - width], -1)
    return torch.cat([rope.Fused.apply(first, cos, sin, None, numbers), rest], -1)


def _gate_and_up_apart(operands: Operands) -> list[Any] | None:
    """The operands of an MLP whose gate and up are one matrix, with one adapter.

    That has one dropout mask, and the kernel draws two.
    """
    weight, _, first_a, first_b, *down = operands.tensors
    if operands.projection.rate or not isinstance(weight, Tensor):
        return None
    halves = zip(weight.chunk(2), first_b.chunk(2), strict=True)
    return [*(tensor for rows, b in halves for tensor in (rows, None, first_a, b)), *down]


def _wrapped(module: Any) -> list[Any]:
    """PEFT's wrappers from the outside in, and then the module that they wrap."""
    return [module, *_wrapped(module.base_layer)] if type(module) is ParamWrapper else [module]


def _expert_adapter(wrapper: Any) -> tuple[Tensor, Tensor]:
    """Each expert's A and B. PEFT stores A expert by expert, and B rank by rank."""
    name = sole_adapter(wrapper)
    count = wrapper.num_experts
    a = wrapper.lora_A[name].weight
    b = wrapper.lora_B[name].weight
    return a.unflatten(0, (count, -1)) * wrapper.scaling[name], b.unflatten(1, (-1, count)).permute(2, 0, 1)

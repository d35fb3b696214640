"""fusion.lora: cheaper ways to compute a LoRA layer. PEFT's passes over the output five times more than it must."""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from sweeper.errors import Unsupported
from sweeper.records.config.setup import CheckpointMode, LoraPath, Setup


def apply(model: nn.Module, setup: Setup, alone: bool) -> list[str]:
    """`alone`: it is the only fusion asked for, so it has to act."""
    layers = [module for module in model.modules() if isinstance(module, lora.LoraLayer)]
    plain = [layer for layer in layers if type(layer) is lora.Linear and not layer.lora_variant]
    if not plain and alone:
        raise Unsupported("the model has no plain LoRA layer to act on")
    for layer in layers:
        layer.cast_input_dtype_enabled = False  # autocast would only cast the fp32 copy back
    if setup.fusion.lora is LoraPath.uncast:
        return [f"fusion: {len(layers)} LoRA layers take their input uncast"]
    # A compiler fuses the sum itself, and selective checkpointing keeps products that must then not change.
    in_place = not setup.compiled and setup.checkpointing.mode is not CheckpointMode.selective
    for layer in plain:
        layer.__class__ = FusedLinear
        layer.in_place = in_place and _is_bare(layer)
    return [f"fusion: {len(plain)} LoRA layers, of which {sum(layer.in_place for layer in plain)} add in place"]


def _is_bare(layer: Any) -> bool:
    """Whether going around the frozen layer's own forward pass would skip nothing, such as a user's patch."""
    base = layer.base_layer
    hooks = base._forward_hooks or base._forward_pre_hooks or base._backward_hooks or base._backward_pre_hooks
    stock = isinstance(base, nn.Linear) and getattr(base.forward, "__module__", None) == nn.Linear.__module__
    frozen = not any(weight.requires_grad for weight in base.parameters())
    undropped = all(isinstance(dropout, nn.Identity) for dropout in layer.lora_dropout.values())
    return stock and frozen and undropped and not hooks and not any(layer.lora_bias.values())


class FusedLinear(lora.Linear):
    in_place: bool

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        names = self.active_adapters
        if args or kwargs or self.disable_adapters or self.merged or len(names) != 1 or names[0] not in self.lora_A:
            return super().forward(x, *args, **kwargs)
        base, down, up, scale = self.base_layer, self.lora_A[names[0]], self.lora_B[names[0]], self.scaling[names[0]]
        if not self.in_place:
            return base(x) + up(down(self.lora_dropout[names[0]](x)) * scale)
        weight = base.weight
        rows = x.reshape(-1, x.shape[-1]).to(weight.dtype)
        return _Sum.apply(rows, weight, base.bias, down.weight, up.weight, scale).unflatten(0, x.shape[:-1])


class _Sum(torch.autograd.Function):
    """The thin product is written first, and the large one is accumulated onto it, which costs it next to nothing."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
    ) -> Any:
        down, up, ctx.scale = down.to(x.dtype), up.to(x.dtype), scale
        low = (x @ down.T).mul_(scale)
        ctx.save_for_backward(x, weight, down, up, low)
        return nn.functional.linear(low, up, bias).addmm_(x, weight.T)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, down, up, low = ctx.saved_tensors
        to_low = (upstream @ up).mul_(ctx.scale)
        to_x = (to_low @ down).addmm_(upstream, weight) if ctx.needs_input_grad[0] else None
        return to_x, None, None, to_low.T @ x, upstream.T @ low, None

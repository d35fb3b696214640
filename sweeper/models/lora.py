"""A cheaper PEFT LoRA layer. PEFT's own reads and writes the output five more times than it needs to."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from sweeper.kernels.lora import Fused


def drop_input_casts(model: nn.Module) -> int:
    """Stop PEFT casting each LoRA input to fp32, which autocast would only cast back. Returns the number of layers."""
    layers = [module for module in model.modules() if isinstance(module, lora.LoraLayer)]
    for layer in layers:
        layer.cast_input_dtype_enabled = False
    return len(layers)


def plain_layers(model: nn.Module) -> list[Any]:
    """The ordinary LoRA linear layers, as opposed to variants such as DoRA."""
    return [module for module in model.modules() if type(module) is lora.Linear and not module.lora_variant]


def fuse(layer: Any, in_place: bool) -> None:
    layer.__class__ = FusedLinear
    layer.in_place, layer.siblings = in_place and _is_bare(layer), None


def _is_bare(layer: Any) -> bool:
    """Whether bypassing the frozen layer's own forward would skip nothing, such as a hook or a user's patch."""
    base = layer.base_layer
    hooks = base._forward_hooks or base._forward_pre_hooks or base._backward_hooks or base._backward_pre_hooks
    stock = isinstance(base, nn.Linear) and getattr(base.forward, "__module__", None) == nn.Linear.__module__
    frozen = not any(weight.requires_grad for weight in base.parameters())
    undropped = all(isinstance(dropout, nn.Identity) for dropout in layer.lora_dropout.values())
    return stock and frozen and undropped and not hooks and not any(layer.lora_bias.values())


@contextmanager
def finding_siblings(model: nn.Module, proofs: list[str]) -> Iterator[None]:
    """Watch a forward pass for layers that read the same input, as q, k and v do, and group them to compute as one."""
    calls: list[tuple[str, FusedLinear, Tensor]] = []

    def note(parent: str, layer: FusedLinear, args: tuple[Tensor, ...]) -> None:
        calls.extend((parent, layer, x) for x in args[:1])

    with ExitStack() as stack:
        for name, layer in model.named_modules():
            if isinstance(layer, FusedLinear) and layer.in_place:
                stack.enter_context(layer.register_forward_pre_hook(partial(note, name.rpartition(".")[0])))
        yield
    times, readers = Counter(layer for _, layer, _ in calls), defaultdict(list)
    for parent, layer, x in calls:
        if times[layer] == 1:
            readers[parent, id(x)].append(layer)
    groups = [_Siblings(layers) for layers in readers.values() if len(layers) > 1]
    for group in groups:
        for layer in group.layers:
            layer.siblings = group
    if groups:
        proofs.append(f"fusion: {len(groups)} groups of LoRA layers share an input, and their LoRA matmuls on it")


class FusedLinear(lora.Linear):
    in_place: bool
    siblings: "_Siblings | None"

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or not (name := self.sole_adapter()):
            return super().forward(x, *args, **kwargs)
        if not self.in_place:
            low = self.lora_A[name](self.lora_dropout[name](x))
            return self.base_layer(x) + self.lora_B[name](low * self.scaling[name])
        # Without autograd, nothing would notice if the input changed in place between two siblings.
        if self.siblings and torch.is_grad_enabled() and (output := self.siblings.output(self, x, name)) is not None:
            return output
        return _outputs([self], x, name)[0]

    def sole_adapter(self) -> str | None:
        """The name of the one active, unmerged adapter; in any other state PEFT's own forward runs."""
        names = self.active_adapters
        plain = len(names) == 1 and names[0] in self.scaling and not (self.disable_adapters or self.merged)
        return names[0] if plain else None


class _Siblings:
    """Layers that read one input. The first computes all outputs, and the others pick theirs up."""

    def __init__(self, layers: list[FusedLinear]) -> None:
        self.layers = layers
        self.waiting: dict[FusedLinear, tuple[Tensor, Tensor]] = {}  # an input, and the layer's output for it

    def output(self, layer: FusedLinear, x: Tensor, name: str) -> Tensor | None:
        first, *others = self.layers
        if layer is first and all(
            other.sole_adapter() == name and other.scaling[name] == first.scaling[name] for other in others
        ):
            outputs = _outputs(self.layers, x, name)
            self.waiting = {each: (x, output) for each, output in zip(self.layers, outputs, strict=True)}
        given, output = self.waiting.pop(layer, (None, None))
        return output if given is x else None


def _outputs(layers: list[FusedLinear], x: Tensor, name: str) -> list[Tensor]:
    tensors = []
    for layer in layers:
        base = layer.base_layer
        tensors += [base.weight, base.bias, layer.lora_A[name].weight, layer.lora_B[name].weight]
    rows = x.reshape(-1, x.shape[-1]).to(tensors[0].dtype)
    outputs = Fused.apply(rows, layers[0].scaling[name], *tensors)
    return [output.view(*x.shape[:-1], output.shape[1]) for output in outputs]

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
    """Stop PEFT casting each LoRA input to fp32 where autocast would only cast it back. Returns the layers' number."""
    layers: list[Any] = [module for module in model.modules() if isinstance(module, lora.LoraLayer)]
    for layer in layers:
        layer._cast_input_dtype = _cast_unless_autocast
    return len(layers)


def _cast_unless_autocast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x is None or torch.is_autocast_enabled(x.device.type) else x.to(dtype)


def plain_layers(model: nn.Module) -> list[Any]:
    """The ordinary LoRA linear layers: no variant such as DoRA, no bias, and no forward of another library's."""
    layers: list[Any] = [each for each in model.modules() if type(each) is lora.Linear and "forward" not in vars(each)]
    return [layer for layer in layers if not layer.lora_variant and not any(layer.lora_bias.values())]


def fuse(layer: Any, in_place: bool) -> None:
    base = layer.base_layer
    stock = isinstance(base, nn.Linear) and type(base).forward is nn.Linear.forward
    undropped = all(isinstance(dropout, nn.Identity) for dropout in layer.lora_dropout.values())
    layer.__class__ = FusedLinear
    layer.in_place, layer.siblings = in_place and stock and undropped, None


def _is_bare(module: nn.Module) -> bool:
    """Whether bypassing this module's call would skip nothing, such as a hook or a user's patch."""
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return not hooks and "forward" not in vars(module)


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
        if self.siblings and (output := self.siblings.collect(self, x)) is not None:
            return output
        if not self.can_add_in_place(name, x):
            frozen, down = self.base_layer(x), self.lora_A[name]
            low = down(self.lora_dropout[name](_cast_unless_autocast(x, down.weight.dtype)))
            return (frozen + self.lora_B[name](low * self.scaling[name])).to(frozen.dtype)
        # Without autograd, nothing would notice if the input changed in place between two siblings.
        leads = self.siblings and self.siblings.layers[0] is self and torch.is_grad_enabled()
        output = self.siblings.compute(x, name) if self.siblings and leads else None
        return _outputs([self], x, name)[0] if output is None else output

    def sole_adapter(self) -> str | None:
        """The name of the one active, unmerged adapter; in any other state PEFT's own forward runs."""
        names = self.active_adapters
        plain = len(names) == 1 and names[0] in self.scaling and not (self.disable_adapters or self.merged)
        return names[0] if plain and not self.lora_variant and not self.lora_bias[names[0]] else None

    def can_add_in_place(self, name: str, x: Tensor) -> bool:
        """Asked at every call, since training may unfreeze a weight or add a hook at any time."""
        if not self.in_place:
            return False
        base, device = self.base_layer, x.device.type
        if torch.is_autocast_enabled(device) and base.weight.dtype != torch.get_autocast_dtype(device):
            return False
        frozen = not any(weight is not None and weight.requires_grad for weight in base._parameters.values())
        undropped = isinstance(self.lora_dropout[name], nn.Identity)
        return frozen and undropped and all(map(_is_bare, (base, self.lora_A[name], self.lora_B[name])))


class _Siblings:
    """Layers that read one input. The first computes all outputs, and the others pick theirs up."""

    def __init__(self, layers: list[FusedLinear]) -> None:
        self.layers = layers
        self.waiting: dict[FusedLinear, tuple[Tensor, Tensor]] = {}  # an input, and the layer's output for it

    def compute(self, x: Tensor, name: str) -> Tensor | None:
        """Compute for all and return the first layer's output, if all are in the same state."""
        first, *others = self.layers
        alike = (each.sole_adapter() == name and each.scaling[name] == first.scaling[name] for each in others)
        if not (all(alike) and all(each.can_add_in_place(name, x) for each in others)):
            return None
        own, *outputs = _outputs(self.layers, x, name)
        self.waiting = {each: (x, output) for each, output in zip(others, outputs, strict=True)}
        return own

    def collect(self, layer: FusedLinear, x: Tensor) -> Tensor | None:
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

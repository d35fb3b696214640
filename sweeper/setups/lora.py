"""fusion.lora: cheaper ways to compute a LoRA layer. PEFT's passes over the output five times more than it must."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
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


@contextmanager
def finding_siblings(model: nn.Module, proofs: list[str]) -> Iterator[None]:
    """Around a forward pass. Layers of one module that read one tensor, as q, k and v do, then compute as one."""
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
        proofs.append(f"fusion: {len(groups)} groups of LoRA layers share an input, and their thin products with it")


class FusedLinear(lora.Linear):
    in_place: bool
    siblings: "_Siblings | None" = None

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
        names = self.active_adapters
        plain = len(names) == 1 and names[0] in self.scaling and not (self.disable_adapters or self.merged)
        return names[0] if plain else None


class _Siblings:
    """The first computes for all, and the others collect."""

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
    outputs = _Sums.apply(rows, layers[0].scaling[name], *tensors)
    return [output.view(*x.shape[:-1], output.shape[1]) for output in outputs]


class _Sums(torch.autograd.Function):
    """A thin product is written first, and the large ones are accumulated onto it, which costs them next to nothing.

    `tensors` are each layer's frozen weight and bias, and its adapter's two matrices.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: float, *tensors: Tensor) -> Any:
        weights, biases, downs, ups = (tensors[index::4] for index in range(4))
        ctx.scale, ctx.ranks = scale, [down.shape[0] for down in downs]
        down, ups = _joined(downs, dim=0).to(x.dtype), tuple(up.to(x.dtype) for up in ups)
        low = F.linear(x, down).mul_(scale)
        ctx.save_for_backward(x, down, low, *weights, *ups)
        layers = zip(low.split_with_sizes(ctx.ranks, 1), ups, biases, weights, strict=True)
        return tuple(F.linear(own_low, up, bias).addmm_(x, weight.T) for own_low, up, bias, weight in layers)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        x, down, low, *matrices = ctx.saved_tensors
        weights, ups = matrices[: len(upstreams)], matrices[len(upstreams) :]
        to_low = _joined(list(map(torch.mm, upstreams, ups)), dim=1).mul_(ctx.scale)
        to_x = to_low @ down if ctx.needs_input_grad[0] else None
        to_downs, lows = (to_low.T @ x).split_with_sizes(ctx.ranks), low.split_with_sizes(ctx.ranks, 1)
        to_tensors: list[Tensor | None] = []
        for upstream, weight, to_down, own_low in zip(upstreams, weights, to_downs, lows, strict=True):
            if to_x is not None:
                to_x.addmm_(upstream, weight)
            to_tensors += [None, None, to_down, upstream.T @ own_low]
        return to_x, None, *to_tensors


def _joined(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return torch.cat(list(tensors), dim) if len(tensors) > 1 else tensors[0]

"""A cheaper PEFT LoRA layer. PEFT's own reads and writes the output five more times than it needs to."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn

from sweeper.kernels.frozen import Quantized, Weight
from sweeper.kernels.lora import Fused, Projection, is_decoding
from sweeper.models.quantized import weight_of
from sweeper.models.traversal import has_hooks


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
    layers: list[Any] = [each for each in model.modules() if _fused_class(each) and "forward" not in vars(each)]
    return [layer for layer in layers if not layer.lora_variant and not any(layer.lora_bias.values())]


def fuse(layer: Any, in_place: bool, projection: type[Projection] = Projection) -> None:
    base = layer.base_layer
    layer.__class__ = _fused_class(layer)
    stock = isinstance(base, layer.frozen_class) and type(base).forward is layer.frozen_class.forward
    layer.in_place = in_place and stock
    layer.projection = projection
    layer.siblings = None


def _fused_class(layer: nn.Module) -> Any:
    if type(layer).__name__ == "Linear4bit" and type(layer).__module__ == "peft.tuners.lora.bnb":
        return _fused_4bit_class()
    return FusedDense if type(layer) is lora.Linear else None


@cache
def _fused_4bit_class() -> type:
    """The fused layer on a 4-bit frozen layer. It is made on first use, since bitsandbytes is optional."""
    import bitsandbytes
    from peft.tuners.lora.bnb import Linear4bit

    class FusedLinear4bit(FusedLinear, Linear4bit):
        frozen_class = bitsandbytes.nn.Linear4bit
        frozen_weight = staticmethod(weight_of)

    return FusedLinear4bit


def dropout_settings(model: nn.Module) -> set[tuple[int, float]]:
    """The ranks and rates of the adapters that have dropout."""
    layers = [each for each in model.modules() if isinstance(each, FusedLinear)]
    rates = ((layer.r[name], getattr(each, "p", 0)) for layer in layers for name, each in layer.lora_dropout.items())
    return {(rank, rate) for rank, rate in rates if 0 < rate < 1}


def sole_adapter(layer: Any) -> str | None:
    """The name of the one active, unmerged adapter; in any other state PEFT's own forward runs."""
    names = layer.active_adapters
    plain = len(names) == 1 and names[0] in layer.scaling and not (layer.disable_adapters or layer.merged)
    return names[0] if plain and not layer.lora_variant and not layer.lora_bias[names[0]] else None


def would_narrow(dtype: torch.dtype, *others: torch.dtype | None) -> bool:
    """Whether any of the others has more bits. Without autocast, a kernel in `dtype` would lower its precision."""
    return any(other and other.itemsize > dtype.itemsize for other in others)


def _may_compute_in(dtype: torch.dtype, x: Tensor, *own: torch.dtype | None) -> bool:
    """Whether it is autocast's dtype or, without autocast, no narrower than those that the layer computes in."""
    if torch.is_autocast_enabled(x.device.type):
        return dtype == torch.get_autocast_dtype(x.device.type)
    return not would_narrow(dtype, *own)


def _is_bare(module: nn.Module) -> bool:
    """Whether bypassing this module's call would skip nothing, such as a hook or a user's patch."""
    return not has_hooks(module) and "forward" not in vars(module)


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
    times = Counter(layer for _, layer, _ in calls)
    readers = defaultdict(list)
    for parent, layer, x in calls:
        if times[layer] == 1:
            readers[parent, id(x)].append(layer)
    groups = [_Siblings(layers) for layers in readers.values() if len(layers) > 1]
    for group in groups:
        for layer in group.layers:
            layer.siblings = group
    if groups:
        proofs.append(f"fusion: {len(groups)} groups of LoRA layers share an input, and their LoRA matmuls on it")


class Operands(NamedTuple):
    """What `kernels.lora` takes of one or more layers."""

    projection: Projection
    rank: int
    tensors: list[Any]

    def rows(self, x: Tensor) -> Tensor:
        return x.reshape(-1, x.shape[-1]).to(self.tensors[0].dtype).contiguous()

    def outputs(self, x: Tensor) -> list[Tensor]:
        outputs = Fused.apply(self.rows(x), self.projection, *self.tensors)
        return [output.view(*x.shape[:-1], output.shape[1]) for output in outputs]


def joint_operands(layers: list[Any], x: Tensor) -> Operands | None:
    """The operands of all these layers, if each can add in place, at one rank, scale and dropout rate."""
    first, *others = parts = [layer.operands(x) if isinstance(layer, FusedLinear) else None for layer in layers]
    if not (first and all(other and other[:2] == first[:2] for other in others)):
        return None
    return first._replace(tensors=[tensor for part in filter(None, parts) for tensor in part.tensors])


class FusedLinear(nn.Module, lora.LoraLayer):
    """Goes before one of PEFT's layers among a class's bases."""

    __getattr__: Callable[..., Any]
    _modules: dict[str, Any]
    frozen_class: type[nn.Module]  # whose forward pass the fused kernels repeat
    frozen_weight: Callable[[Any], Weight]  # of such a layer
    in_place: bool
    projection: type[Projection]
    siblings: "_Siblings | None"

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs:
            return super().forward(x, *args, **kwargs)
        name = sole_adapter(self)
        if not name:
            output = self._without_adapters(x)
            return super().forward(x) if output is None else output
        if self.siblings and (output := self.siblings.output(self, x)) is not None:
            return output
        operands = self.operands(x)
        if operands and is_decoding(x):
            return operands.projection.decode(operands.rows(x), *operands.tensors)[:, None]
        if operands:
            return operands.outputs(x)[0]
        frozen = self.base_layer(x)
        down = self.lora_A[name]
        low = down(self.lora_dropout[name](_cast_unless_autocast(x, down.weight.dtype)))
        return (frozen + self.lora_B[name](low * self.scaling[name])).to(frozen.dtype)

    def operands(self, x: Tensor) -> Operands | None:
        """The operands for the fused kernel, or None if the layer cannot add in place now.

        Asked at every call: training may unfreeze a weight, or add a hook.
        """
        if not (self.in_place and (name := sole_adapter(self))):
            return None
        children = self._modules  # nn.Module's own lookup of a child is ten times as slow
        base = children["base_layer"]
        dropout = children["lora_dropout"][name]
        down = children["lora_A"][name]
        up = children["lora_B"][name]
        if type(dropout) not in (nn.Identity, nn.Dropout) or not all(map(_is_bare, (base, dropout, down, up))):
            return None
        rate = dropout.p if type(dropout) is nn.Dropout and dropout.training else 0.0
        if rate == 1 or any(weight is not None and weight.requires_grad for weight in base._parameters.values()):
            return None
        tensors: list[Any] = [self.projection.taking(self.frozen_weight(base)), base.bias, down.weight, up.weight]
        if not _may_compute_in(tensors[0].dtype, x, down.weight.dtype, vars(base).get("compute_dtype")):
            return None
        return Operands(self.projection(self.scaling[name], rate), tensors[2].shape[0], tensors)

    def _without_adapters(self, x: Tensor) -> Tensor | None:
        """A 4-bit layer's output in a reference pass, from the same dequantised matrix as in training. Else None."""
        base = self._modules["base_layer"]
        is_reference_pass = self.disable_adapters and not (self.merged or torch.is_grad_enabled() or is_decoding(x))
        if not (is_reference_pass and self.in_place and _is_bare(base)):
            return None
        weight = self.projection.taking(self.frozen_weight(base))
        if not (isinstance(weight, Quantized) and _may_compute_in(weight.dtype, x, base.compute_dtype)):
            return None
        bias = None if base.bias is None else base.bias.to(weight.dtype)
        return F.linear(x.to(weight.dtype), weight.dense(), bias).to(x.dtype)


class FusedDense(FusedLinear, lora.Linear):
    frozen_class = nn.Linear
    frozen_weight = staticmethod(attrgetter("weight"))


class _Siblings:
    """Layers that read one input. The first computes all outputs, and the others pick theirs up."""

    def __init__(self, layers: list[FusedLinear]) -> None:
        self.layers = layers
        self.waiting: dict[FusedLinear, tuple[Tensor, Tensor]] = {}  # an input, and the layer's output for it

    def output(self, layer: FusedLinear, x: Tensor) -> Tensor | None:
        # Without autograd, nothing would notice if the input changed in place between two siblings.
        if layer is self.layers[0] and torch.is_grad_enabled() and (operands := joint_operands(self.layers, x)):
            self.waiting = {each: (x, output) for each, output in zip(self.layers, operands.outputs(x), strict=True)}
        given, output = self.waiting.pop(layer, (None, None))
        return output if given is x else None

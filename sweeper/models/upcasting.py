"""fp32 arithmetic without room for fp32 weights: frozen weights stay as they are stored, and are upcast on use."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sweeper.models.quantized import is_castable


class _Upcasting(nn.Module):
    _upcast_to: dict[str, Any] | None

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if isinstance(value, nn.Parameter) and is_castable(value) and not value.requires_grad and self._upcast_to:
            return value.to(**self._upcast_to)
        return value


class _UpcastingRows(_Upcasting):
    """An embedding that upcasts only the rows that it looks up. A whole table takes gigabytes in fp32."""

    def forward(self: Any, input: Tensor) -> Tensor:
        weight = stored_weight(self)
        if weight is None or self.max_norm is not None:
            return nn.Embedding.forward(self, input)
        return F.embedding(input.to(weight.device), weight).to(**self._upcast_to)


def stored_weight(module: nn.Module) -> Tensor | None:
    """The module's weight as it is stored, if that is whole and the module would upcast it."""
    weight = module._parameters.get("weight")
    is_upcast = isinstance(module, _Upcasting) and module._upcast_to
    if not (is_upcast and type(weight) is nn.Parameter):
        return None
    return weight if is_castable(weight) and not weight.requires_grad else None


def upcast_on_use(model: nn.Module, device: torch.device) -> None:
    """Keeps the weights' names and values. Those already in fp32 go back to bf16, if that loses nothing."""
    for module in model.modules():
        frozen = [weight for weight in module.parameters(recurse=False) if not weight.requires_grad]
        for weight in filter(is_castable, frozen):
            if weight.dtype is torch.float32 and torch.equal(weight, weight.bfloat16()):
                weight.data = weight.data.bfloat16()
        if frozen:
            upcast_module(module, device)


def upcast_narrow_weights(model: nn.Module) -> None:
    """Make every module read its frozen 16-bit weights in fp32. The weights themselves are not touched."""
    for module in model.modules():
        weights = (weight for weight in module._parameters.values() if weight is not None)
        if any(weight.element_size() == 2 and is_castable(weight) for weight in weights):
            upcast_module(module)


def upcast_module(module: nn.Module, device: torch.device | None = None) -> None:
    """Make the module read its frozen weights in fp32, on `device` or else where they are."""
    if not isinstance(module, _Upcasting):
        module.__class__ = _upcasting(type(module))  # type: ignore[arg-type]
        vars(module)["_upcast_to"] = {"device": device, "dtype": torch.float32}


@contextmanager
def as_stored(model: nn.Module) -> Iterator[None]:
    """Suspend the upcasting, for a patch, whose changes to an upcast copy would be lost."""
    targets = {module: module._upcast_to for module in model.modules() if isinstance(module, _Upcasting)}
    for module in targets:
        module._upcast_to = None
    try:
        yield
    finally:
        for module, target in targets.items():
            module._upcast_to = target


@cache
def _upcasting(kind: type) -> type:
    bases = (_UpcastingRows, kind) if kind is nn.Embedding else (kind, _Upcasting)
    return type(kind.__name__, bases, {"__module__": kind.__module__})

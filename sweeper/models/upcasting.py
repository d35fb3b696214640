"""fp32 arithmetic without room for fp32 weights: frozen weights stay as they are stored, and are upcast on use."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import nn

from sweeper.models.quantized import is_castable


class _Upcasting(nn.Module):
    _upcast_to: dict[str, Any] | None

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if isinstance(value, nn.Parameter) and is_castable(value) and not value.requires_grad and self._upcast_to:
            return value.to(**self._upcast_to)
        return value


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
    return type(kind.__name__, (kind, _Upcasting), {"__module__": kind.__module__})

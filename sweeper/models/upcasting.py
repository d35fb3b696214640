"""fp32 arithmetic without room for fp32 weights: frozen weights stay as they are stored, and are upcast on use."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import nn

from sweeper.kernels.upcast_table import UpcastTable
from sweeper.models.quantized import is_castable


class _Upcasting(nn.Module):
    _upcast_to: dict[str, Any] | None
    _holds_table: bool  # with a row for each word, which takes gigabytes in fp32

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if not (isinstance(value, nn.Parameter) and is_castable(value) and not value.requires_grad and self._upcast_to):
            return value
        device = self._upcast_to["device"] or value.device
        is_table = self._holds_table and name == "weight" and type(value) is nn.Parameter
        needs_copy = value.dtype is not torch.float32 or value.device.type != device.type
        if is_table and needs_copy and not torch.compiler.is_compiling():
            return UpcastTable.of(value, device)
        return value.to(**self._upcast_to)


def upcast_on_use(model: nn.Module, device: torch.device) -> None:
    """Keeps the weights' names and values. Those already in fp32 go back to bf16, if that loses nothing."""
    for module in model.modules():
        frozen = [weight for weight in module.parameters(recurse=False) if not weight.requires_grad]
        for weight in filter(is_castable, frozen):
            if weight.dtype is torch.float32 and torch.equal(weight, weight.bfloat16()):
                weight.data = weight.data.bfloat16()
        if frozen:
            _upcast(module, model, device)


def upcast_narrow_weights(model: nn.Module) -> None:
    """Make every module read its frozen 16-bit weights in fp32. The weights themselves are not touched."""
    for module in model.modules():
        weights = (weight for weight in module._parameters.values() if weight is not None)
        if any(weight.element_size() == 2 and is_castable(weight) for weight in weights):
            _upcast(module, model)


def _upcast(module: nn.Module, model: Any, device: torch.device | None = None) -> None:
    """Make this module of the model read its frozen weights in fp32, on `device` or else where they are."""
    if isinstance(module, _Upcasting):
        return
    is_head = hasattr(model, "get_output_embeddings") and module is model.get_output_embeddings()
    vars(module)["_holds_table"] = is_head or isinstance(module, nn.Embedding)
    vars(module)["_upcast_to"] = {"device": device, "dtype": torch.float32}
    module.__class__ = _upcasting(type(module))  # type: ignore[arg-type]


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

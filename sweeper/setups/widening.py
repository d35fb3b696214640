"""fp32 arithmetic without room for fp32 weights: frozen weights stay as they are stored, and are widened on use."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import nn


class _Widening(nn.Module):
    _widen_on: torch.device | None

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if isinstance(value, nn.Parameter) and not value.requires_grad and value.is_floating_point() and self._widen_on:
            return value.to(self._widen_on, torch.float32)
        return value


def widen_on_use(model: nn.Module, device: torch.device) -> None:
    """Names and values stay the same. Weights that were widened already are narrowed again, if that loses nothing."""
    for module in model.modules():
        frozen = [weight for weight in module.parameters(recurse=False) if not weight.requires_grad]
        for weight in frozen:
            if weight.dtype is torch.float32 and torch.equal(weight, weight.bfloat16()):
                weight.data = weight.data.bfloat16()
        if frozen and not isinstance(module, _Widening):
            module.__class__ = _widening(type(module))  # type: ignore[arg-type]
            vars(module)["_widen_on"] = device


def move_frozen_to_host(model: nn.Module) -> None:
    for weight in model.parameters():
        if not weight.requires_grad:
            weight.data = weight.data.cpu()


@contextmanager
def as_stored(model: nn.Module) -> Iterator[None]:
    """For a patch, whose changes to a widened copy would be lost."""
    devices = {module: module._widen_on for module in model.modules() if isinstance(module, _Widening)}
    for module in devices:
        module._widen_on = None
    try:
        yield
    finally:
        for module, device in devices.items():
            module._widen_on = device


@cache
def _widening(kind: type) -> type:
    return type(kind.__name__, (kind, _Widening), {"__module__": kind.__module__})

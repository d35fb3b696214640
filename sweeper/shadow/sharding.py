"""A user's model under FSDP2, which ties its hooks and its weights to one module tree."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from sweeper.libraries import is_users, module_of
from sweeper.models.traversal import hook_tables, modules_of
from sweeper.options.parallel import SHARDABLE
from sweeper.options.setup import Setup

NEEDS_WHOLE_WEIGHTS = "it needs weights that stay whole and in place, and FSDP's do not"


def is_sharded(model: nn.Module) -> bool:
    return any(isinstance(module, FSDPModule) for module in modules_of(model))


def is_fsdp_hook(hook: object) -> bool:
    return module_of(hook).startswith("torch.distributed.fsdp")


def unsharded_class(module: nn.Module) -> type:
    """The class that a module had before FSDP gave it a subclass."""
    return next(kind for kind in type(module).__mro__ if not issubclass(kind, FSDPModule))


def obstacles(setup: Setup, layers: list[nn.Module]) -> dict[str, str]:
    """The setup's groups that cannot run on a sharded model with these layers, and why."""
    groups = [group for group, option in setup.options.items() if option.active and group not in SHARDABLE]
    if setup.precision.fp8:
        groups.append("precision")
    found = dict.fromkeys(groups, NEEDS_WHOLE_WEIGHTS)
    if any(hasattr(layer, "_checkpoint_wrapped_module") for layer in layers):
        found["checkpointing"] = "FSDP's own activation checkpointing is on"
    elif setup.checkpointing.depends_on_size and any(is_sharded(part) for layer in layers for part in layer.children()):
        found["checkpointing"] = "ranks would recompute different layers, and FSDP gathers weights inside of them"
    return found


def gathering(weights: dict[str, Any]) -> dict[str, Any]:
    """A module's table of weights, made to gather each sharded one whenever it is read."""
    return _Gathering(weights) if any(isinstance(weight, DTensor) for weight in weights.values()) else weights


@contextmanager
def gathered_on_use(model: nn.Module) -> Iterator[None]:
    """Switch FSDP and the user's hooks off, and gather weights as they are read. All ranks must compute the same.

    FSDP itself allows only passes through the whole model. This way any part of it can be probed.
    """
    with ExitStack() as stack:
        for module in modules_of(model):
            for table in hook_tables(module):
                for key, hook in table.items():
                    if is_fsdp_hook(hook) or is_users(hook):
                        stack.callback(table.__setitem__, key, hook)
                        table[key] = _idle  # it keeps its place, so that options see the hook that they will meet
            stack.callback(setattr, module, "_parameters", module._parameters)
            module._parameters = gathering(module._parameters)
        yield


class _Gathering(dict[str, Any]):
    """Listing it gives the shards, and reading one by name gives the whole weight."""

    def __getitem__(self, name: str) -> Tensor | None:
        weight = super().__getitem__(name)
        if not isinstance(weight, DTensor):
            return weight
        whole = weight.to(torch.device(weight.device_mesh.device_type)).full_tensor()  # type: ignore[attr-defined]
        return whole if weight.requires_grad else nn.Parameter(whole, requires_grad=False)


def _idle(*_: Any) -> None:
    pass

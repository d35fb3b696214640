"""A user's model under FSDP2: what a winner leaves out there, and how it is checked and applied all the same."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from accelerate.utils import broadcast_object_list, gather_object, send_to_device
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from sweeper.errors import Unsupported
from sweeper.integrations.batches import collated_like
from sweeper.models.traversal import hook_tables, modules_of
from sweeper.models.upcasting import upcast_module
from sweeper.options.base import Target
from sweeper.options.parallel import SHARDABLE
from sweeper.options.precision import Precision
from sweeper.options.setup import Setup
from sweeper.records import Example
from sweeper.workloads.applied import AppliedSetup

OWN_LOSS = "FSDP gathers the head only inside the model's forward pass"
FILLER = Example(np.zeros(2, np.int64), np.zeros(2, np.bool_))  # it has no label, and so no gradient


def is_sharded(model: nn.Module) -> bool:
    return any(isinstance(module, FSDPModule) for module in modules_of(model))


def shards(trainer: Any) -> bool:
    """Whether its model is sharded, or will be as it starts to train."""
    return bool(trainer.is_fsdp_enabled) or is_sharded(trainer.model)


def obstacles(trainer: Any, applied: AppliedSetup, setup: Setup) -> dict[str, str]:
    """The winner's groups that cannot run on this sharded model, and why."""
    whole = [group for group, option in setup.options.items() if option.active and group not in SHARDABLE]
    whole += ["kernels"] * bool(setup.kernels.patch and "kernels" not in applied.changes)
    whole += ["precision"] * setup.precision.fp8
    found = dict.fromkeys(whole, "it needs weights that stay whole and in place, and FSDP's do not")
    if trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.activation_checkpointing:
        found["checkpointing"] = "FSDP's own activation checkpointing is on"
    elif setup.checkpointing.depends_on_size and any(
        is_sharded(part) for layer in applied.layers for part in layer.children()
    ):
        found["checkpointing"] = "ranks would recompute different layers, and FSDP gathers weights inside of them"
    return found


def cast_before_sharding(applied: AppliedSetup, precision: Precision) -> None:
    """Give the weights the precision's dtypes, for good: an undo would have to hold on to the whole model."""
    if not is_sharded(applied.model):
        frozen_too, applied.upcast_frozen = not applied.upcast_frozen, False
        precision._cast(applied, frozen_too)


class PrecisionOfShards(Precision):
    """FSDP has fixed the dtypes of its shards. So in fp32, frozen weights that have 16 bits are upcast on use."""

    def _cast(self, target: Target, frozen_too: bool) -> None:
        for module in modules_of(target.model) if self.exact else ():
            narrow = [weight for weight in module.parameters(recurse=False) if weight.element_size() == 2]
            if any(weight.requires_grad for weight in narrow):
                raise Unsupported("the trainable weights were sharded in 16 bits, before the trainer was given them")
            if narrow:
                upcast_module(module)


def run_batches(
    trainer: Any, own_step: Any, applied: AppliedSetup, batches: list[list[Example]], divisor: Any
) -> Tensor:
    """Our step under FSDP: the winner's micro-batches, each through the trainer's own step. Returns the sum of losses.

    Every rank takes part in every gather, so those with fewer micro-batches add fillers.
    """
    keys = {"input_ids", "labels", "position_ids" if applied.setup.packed else "attention_mask"}
    fillers = [[FILLER]] * (max(gather_object([len(batches)])) - len(batches))
    total = torch.zeros((), device=applied.device)
    for batch in batches + fillers:
        total += own_step(trainer.model_wrapped, *send_to_device((collated_like(keys, batch), divisor), applied.device))
    return total


def of_first_rank(batches: list[Any]) -> list[Any]:
    """Rank 0's batches. On the same batches, all ranks read the same weights in the same order."""
    return broadcast_object_list([send_to_device(batches, "cpu")])[0]


@contextmanager
def gathered_on_use(models: list[nn.Module]) -> Iterator[None]:
    """Switch FSDP off, and gather each weight whenever it is read. All ranks must then compute the same.

    FSDP itself allows only passes through the whole model, on its own parameters. This way any part can run, on fp32
    substitutes too, and no rank holds more of the model than it is computing with.
    """
    modules = [module for model in models for module in modules_of(model)]
    with ExitStack() as stack:
        for module in modules:
            if isinstance(module, FSDPModule):
                module.reshard()  # an evaluation leaves the root's weights gathered
        for module in modules:
            for table in hook_tables(module):
                for key, hook in table.items():
                    if getattr(hook, "__module__", "").startswith("torch.distributed.fsdp"):
                        stack.callback(table.__setitem__, key, hook)
                        table[key] = _idle  # it keeps its place, so that options see the hook that they will meet
            if any(isinstance(weight, DTensor) for weight in module._parameters.values()):
                stack.callback(setattr, module, "_parameters", module._parameters)
                module._parameters = _Gathering(module._parameters)
        yield


class _Gathering(dict[str, Any]):
    """A module's table of weights. Listing it gives the shards, and reading one by name gives the whole."""

    def __getitem__(self, name: str) -> Tensor | None:
        if not isinstance(weight := super().__getitem__(name), DTensor):
            return weight
        whole = weight.to(torch.device(weight.device_mesh.device_type)).full_tensor()  # type: ignore[attr-defined]
        return whole if weight.requires_grad else nn.Parameter(whole, requires_grad=False)


def _idle(*_: Any) -> None:
    pass

"""offload: what waits in host memory while the GPU does not need it."""

from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import Any
from weakref import WeakSet

from sweeper.config import OptimizerKind
from sweeper.errors import Unsupported
from sweeper.options.base import Change, Context, Destination, Export, Option, Target
from sweeper.options.checkpointing import CheckpointMode
from sweeper.options.parallel import Strategy

OffloadMode = StrEnum("OffloadMode", "none activations optimizer all")


@dataclass
class Offload(Option):
    mode: OffloadMode = OffloadMode.none

    @property
    def active(self) -> bool:
        return self.mode is not OffloadMode.none

    @property
    def of_activations(self) -> bool:
        return self.mode in (OffloadMode.activations, OffloadMode.all)

    @property
    def of_optimizer(self) -> bool:
        return self.mode in (OffloadMode.optimizer, OffloadMode.all)

    def require_support(self, context: Context) -> None:
        if not self.active:
            return
        context.require_gpu(f"offload={self.mode}")
        context.require_autograd("offload")
        context.require_own_loop("offload")
        setup = context.setup
        if self.of_activations and setup.checkpointing.mode is CheckpointMode.none:
            raise Unsupported("only the inputs of checkpointed layers are offloaded, and checkpointing is off")
        if self.of_activations and setup.graphs.active:
            raise Unsupported("a CUDA graph keeps its activations at fixed addresses, so they cannot be offloaded")
        if self.of_optimizer and context.workload.optimizer.kind is OptimizerKind.paged_adamw_8bit:
            raise Unsupported("a paged optimizer moves its state by itself; try offload=activations")
        if self.of_optimizer and setup.parallel.strategy is Strategy.zero:
            raise Unsupported("ZeRO steps an optimizer of its own; try parallel=ddp, or fsdp with parallel.offload")

    def export(self, to: Destination) -> Export:
        lacking = "It cannot offload as sweeper does, so it needs more GPU memory than was measured."
        return Export(gap=lacking if self.active else None)

    def install(self, target: Target, change: Change) -> None:
        from sweeper.options.offload.inputs import OffloadedInputs

        if len({weight.device for weight in target.model.parameters() if weight.is_cuda}) > 1:
            raise Unsupported("offload serves one GPU, and the model is on several")
        held = _Held()
        if self.of_activations:
            if not target.checkpoints:
                raise Unsupported(
                    "only the inputs of layers that sweeper checkpoints are offloaded, and there are none"
                )
            held.inputs = OffloadedInputs(target.device)
            target.around_checkpoint = held.inputs.saving
        if self.of_optimizer:
            change.take_optimizer = held.take_optimizer
            change.on_undo(held.let_go)
            change.proofs.append("offload: the optimizer's state waits on the host")
        change.prove_step = partial(_prove, held.inputs)
        change.host_bytes = held.host_bytes


class _Held:
    """What is on the host."""

    def __init__(self) -> None:
        self.inputs: Any = None
        self.optimizers = WeakSet[Any]()

    def take_optimizer(self, optimizer: Any) -> None:
        from sweeper.options.offload.optimizer import offloaded

        self.optimizers.add(offloaded(optimizer))

    def let_go(self) -> None:
        for offloaded in self.optimizers:
            offloaded.wanted = False

    def host_bytes(self) -> int:
        return sum(each.host_bytes for each in (self.inputs, *self.optimizers) if each)


def _prove(inputs: Any) -> list[str]:
    if not inputs:
        return []
    if not inputs.fetched:
        raise Unsupported("fewer than two layers were checkpointed, so no input had to wait on the host")
    return [f"offload: {inputs.sent} layer inputs went to the host, and {inputs.fetched} were fetched back"]

"""Making an fp32 cell fit wherever its 16-bit setup does. All of this is slow, so only untimed cells use it."""

import gc
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import torch

from sweeper.cell.loop import Loop
from sweeper.config import AdapterKind, DeviceKind, Machine, ModelFacts
from sweeper.errors import is_out_of_memory
from sweeper.kernels.allocator import empty_cache
from sweeper.models import upcasting
from sweeper.models.quantized import is_castable
from sweeper.options.checkpointing import Checkpointing, CheckpointMode
from sweeper.options.offload import Offload, OffloadMode
from sweeper.options.parallel import Parallel
from sweeper.options.target import Change
from sweeper.records import Job

T = TypeVar("T")

FP32_SHARE, STORED_SHARE = 0.5, 0.8  # of the device: the most that frozen weights may take in fp32, and as stored
SMALL_LOSS_CHUNK = 256


def device_gb(machine: Machine) -> float:
    return machine.memory_gb or torch.cuda.mem_get_info()[1] / 1e9


def offloaded_if_needed(parallel: Parallel, job: Job) -> Parallel:
    """Keep the shards on the host if they would crowd the GPU. Ranks cannot retry, so this is decided beforehand."""
    machine = job.prepared.machine
    if machine.kind is not DeviceKind.cuda or not parallel.shards:
        return parallel
    crowded = parallel.state_gb(job.prepared.context(job.cell.choice.setup)) > FP32_SHARE * device_gb(machine)
    return replace(parallel, offload=parallel.offload or crowded)


def optimizer_offloaded_if_needed(job: Job) -> Offload:
    """The cell's own offload, and that of the optimizer's state too if it would crowd the GPU."""
    setup = job.cell.choice.setup
    machine = job.prepared.machine
    optimizer = job.prepared.workload.optimizer
    possible = machine.kind is DeviceKind.cuda and not (
        setup.parallel.active or optimizer._target_ or optimizer.in_8_bits
    )
    is_full = job.prepared.workload.adapter.kind is AdapterKind.full
    if (
        possible
        and is_full
        and setup.parallel.state_gb(job.prepared.context(setup)) > STORED_SHARE * device_gb(machine)
    ):
        return Offload(OffloadMode.all if setup.offload.of_activations else OffloadMode.optimizer)
    return setup.offload


def room_gb(job: Job) -> float:
    """What is left for a rank's activations, once its weights have their gradients and moments."""
    setup = job.cell.choice.setup
    layout = offloaded_if_needed(setup.parallel, job)
    return STORED_SHARE * device_gb(job.prepared.machine) - layout.state_gb(job.prepared.context(setup))


def place_frozen(model: Any, device: torch.device, memory_gb: float) -> bool:
    """Whether frozen weights are too large for fp32. If so, they move as they are to wherever they fit."""
    frozen = [weight for weight in model.parameters() if not weight.requires_grad and is_castable(weight)]
    if 4 * sum(weight.numel() for weight in frozen) <= FP32_SHARE * memory_gb * 1e9:
        return False
    fit = sum(weight.nbytes for weight in frozen) <= STORED_SHARE * memory_gb * 1e9
    for weight in frozen:
        weight.data = weight.data.to(device if fit else "cpu")
    return True


class OomFallbacks:
    def __init__(self, loop: Loop, step_tokens: int) -> None:
        self.loop = loop
        self.taken = ["memory: frozen weights were kept as stored, and upcast on use"] * loop.applied.upcast_frozen
        self.uncovered: dict[str, str] = {}  # the fallbacks that change what a twin checks
        self._step_tokens, self._fallbacks = step_tokens, self._each_fallback(step_tokens)

    def attempt(self, work: Callable[[], T]) -> T:
        """Run `work`, taking one more fallback each time that it runs out of memory."""
        while True:
            try:
                return work()
            except Exception as error:
                if not is_out_of_memory(error) or not (fallback := next(self._fallbacks, None)):
                    raise
                self.taken.append(f"memory: {fallback}")
            self.loop.discard()
            gc.collect()
            empty_cache()

    def anticipate(self, model: ModelFacts, room_gb: float) -> None:
        """Take fallbacks until the activations should fit. One rank that retried would leave the others waiting."""
        while self._activations_gb(model) > room_gb and (fallback := next(self._fallbacks, None)):
            self.taken.append(f"memory: {fallback}")

    def _activations_gb(self, model: ModelFacts) -> float:
        applied = self.loop.applied
        setup = self.loop.applied.setup
        tokens = min(applied.budget, self._step_tokens)
        checkpoints_all = setup.checkpointing.mode is CheckpointMode.full or "layers" in self.uncovered
        most_kept = setup.threshold_tokens if setup.checkpointing.depends_on_size else tokens
        return model.fp32_activations_gb(tokens, kept=0 if checkpoints_all else min(tokens, most_kept))

    def _each_fallback(self, step_tokens: int) -> Iterator[str]:
        """Apply one fallback after another, those that change the least first."""
        applied = self.loop.applied
        # Each rank would copy every weight that its backward pass needs to the host.
        uses_host = applied.device.type == "cuda" and applied.setup.parallel.processes == 1
        can_upcast = applied.setup.precision.exact and uses_host
        if applied.setup.checkpointing.mode is not CheckpointMode.full:
            applied.apply("checkpointing", Checkpointing(CheckpointMode.full))
            self.uncovered["layers"] = "for lack of memory, the twin checkpointed every layer"
            yield "every layer was checkpointed"
        if uses_host:
            if can_upcast:
                upcasting.upcast_on_use(applied.model, applied.device)
            applied.changes["<on the host>"] = on_host = Change(applied)
            on_host.around_batch = lambda _: torch.autograd.graph.save_on_cpu()
            applied.loss_chunk = SMALL_LOSS_CHUNK
            yield "activations were kept on the host"
        applied.budget = min(applied.budget, step_tokens)
        while applied.budget > max(1, step_tokens // 32):
            applied.budget //= 2
            self.uncovered["budget"] = f"for lack of memory, the twin's micro-batches held {applied.budget:,} tokens"
            yield f"the budget was halved to {applied.budget:,}"
        if can_upcast:
            place_frozen(applied.model, applied.device, memory_gb=0)
            yield "frozen weights were kept on the host"

"""Making an fp32 cell fit wherever its 16-bit setup does. All of this is slow, so only untimed cells use it."""

import gc
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import torch

from sweeper.config import DeviceKind, Machine
from sweeper.errors import is_out_of_memory
from sweeper.models import upcasting
from sweeper.options.checkpointing import Checkpointing, CheckpointMode
from sweeper.options.parallel import Parallel
from sweeper.options.target import Change
from sweeper.records import Job
from sweeper.worker.training import Training

T = TypeVar("T")

FP32_SHARE, STORED_SHARE = 0.5, 0.8  # of the device: the most that frozen weights may take in fp32, and as stored
SMALL_LOSS_CHUNK = 256


def device_gb(machine: Machine) -> float:
    return machine.memory_gb or torch.cuda.mem_get_info()[1] / 1e9


def offloaded_if_needed(parallel: Parallel, job: Job) -> Parallel:
    """Keep the shards on the host if they would crowd the GPU. Ranks cannot retry, so this is decided beforehand."""
    machine = job.prepared.machine
    if machine.kind is not DeviceKind.cuda:
        return parallel
    crowded = parallel.state_gb(job.prepared.context(job.cell.choice.setup)) > FP32_SHARE * device_gb(machine)
    return replace(parallel, offload=parallel.offload or crowded)


def place_frozen(model: Any, device: torch.device, memory_gb: float) -> bool:
    """Whether frozen weights are too large for fp32. If so, they move as they are to wherever they fit."""
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    if 4 * sum(weight.numel() for weight in frozen) <= FP32_SHARE * memory_gb * 1e9:
        return False
    fit = sum(weight.nbytes for weight in frozen) <= STORED_SHARE * memory_gb * 1e9
    for weight in frozen:
        weight.data = weight.data.to(device if fit else "cpu")
    return True


class OomFallbacks:
    def __init__(self, training: Training, step_tokens: int) -> None:
        self.training = training
        self.taken = ["memory: frozen weights were kept as stored, and upcast on use"] * training.applied.upcast_frozen
        self.uncovered: dict[str, str] = {}  # the fallbacks that change what a twin checks
        self._fallbacks = self._each_fallback(step_tokens)

    def attempt(self, work: Callable[[], T]) -> T:
        """Run `work`, taking one more fallback each time that it runs out of memory."""
        while True:
            try:
                return work()
            except Exception as error:
                if not is_out_of_memory(error) or not (fallback := next(self._fallbacks, None)):
                    raise
                self.taken.append(f"memory: {fallback}")
            self.training.discard()
            gc.collect()
            torch.cuda.empty_cache()

    def _each_fallback(self, step_tokens: int) -> Iterator[str]:
        """Those that change the least come first."""
        applied = self.training.applied
        can_upcast = applied.setup.precision.exact and applied.device.type == "cuda"
        if applied.setup.checkpointing.mode is not CheckpointMode.full:
            applied.apply("checkpointing", Checkpointing(CheckpointMode.full))
            self.uncovered["layers"] = "for lack of memory, the twin checkpointed every layer"
            yield "every layer was checkpointed"
        if applied.device.type == "cuda":
            if can_upcast:
                upcasting.upcast_on_use(applied.model, applied.device)
            applied.changes["offload"] = offload = Change(applied)
            offload.around_batch = lambda _: torch.autograd.graph.save_on_cpu()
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

"""The training step of one rank among several. A step keeps its examples, which are divided among the ranks."""

from collections.abc import Iterator
from contextlib import nullcontext
from itertools import chain
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sweeper.cell.loop import DummyBatch, MicroBatch, StepMetrics
from sweeper.cell.optimizers import require_elementwise
from sweeper.cell.origins import Origins
from sweeper.config import DeviceKind, Workload
from sweeper.errors import Unsupported
from sweeper.kernels.shards import local
from sweeper.loops.task.loop import TaskLoop
from sweeper.options.budget import balance
from sweeper.runtime import ranks
from sweeper.runtime.process import Rank
from sweeper.workloads.applied import AppliedSetup, backward_on_this_thread
from sweeper.workloads.task import Loss

T = TypeVar("T")


class DistributedLoop(TaskLoop):
    def __init__(self, applied: AppliedSetup, workload: Workload, origins: Origins) -> None:
        super().__init__(applied, workload, origins)
        self.is_main_rank = dist.get_rank() == 0

    def step(self, examples: list[Any]) -> StepMetrics:
        metrics = super().step(examples)
        dist.all_reduce(metrics.loss)
        return metrics

    def split(self, examples: list[Any], fill: bool = False) -> list[MicroBatch]:
        mine = balance(examples, dist.get_world_size())[dist.get_rank()]
        return self.applied.split(mine, fill) if mine else [DummyBatch([min(examples, key=len)])]

    def gather(self, value: T) -> list[T]:
        return ranks.gather(value)


class ReplicatedLoop(DistributedLoop):
    """A task's loop under DDP, with or without ZeRO. Ranks meet only in a step's last backward pass."""

    def _backward(self, batch: MicroBatch, terms: int, detailed: bool, last: bool) -> Loss:
        with nullcontext() if last else self.applied.ddp.no_sync():
            share, by_term = self.applied.ddp(list(batch), terms, detailed)
            share = share * 0 if isinstance(batch, DummyBatch) else share
            self.scaler.scale(share * dist.get_world_size()).backward()  # DDP takes the mean, and shares must add up
        return Loss(share, by_term)


class ShardedLoop(DistributedLoop):
    """A task's loop under FSDP.

    `weights` are plain tensors on this rank's rows, so the optimizer and the loss scale need no DTensor.
    Every micro-batch's gradient is reduced at once: keeping it for the step's last would need the whole model's room.
    """

    def __init__(self, applied: AppliedSetup, workload: Workload, origins: Origins) -> None:
        require_elementwise(workload.optimizer, applied.device)
        self.fsdp = applied.fsdp
        self.sharded = {name: weight for name, weight in self.fsdp.weights.items() if weight.requires_grad}
        super().__init__(applied, workload, origins)

    def optimized_weights(self) -> dict[str, nn.Parameter]:
        return {name: nn.Parameter(local(weight)) for name, weight in self.sharded.items()}

    def each_backward(
        self, batches: list[MicroBatch], terms: int, detailed: bool = False
    ) -> Iterator[tuple[MicroBatch, Loss]]:
        """Every rank takes part in every gather, so those with fewer micro-batches add short ones that count for 0."""
        dist.all_reduce(most := torch.tensor(len(batches), device=self.applied.device), dist.ReduceOp.MAX)
        shortest = min(chain.from_iterable(batches), key=lambda example: (not example.labels, len(example)))
        dummies: list[MicroBatch] = [DummyBatch([shortest])] * (int(most) - len(batches))
        return super().each_backward(batches + dummies, terms, detailed)

    def finish_gradients(self) -> None:
        self.fsdp.finish_gradients()
        for name, weight in self.sharded.items():
            self.weights[name].grad = None if weight.grad is None else local(weight.grad)
        if self.scaler.is_enabled():  # an overflow in one rank's rows must make every rank skip the step
            nan_or_zero = self._norm() * 0
            for weight in self.weights.values():
                if weight.grad is not None:
                    weight.grad.view(-1)[:1] += nan_or_zero

    def clip(self) -> Tensor:
        nn.utils.clip_grads_with_norm_(self.weights.values(), self.settings.clip, norm := self._norm())
        return norm

    def discard(self) -> None:
        super().discard()
        for weight in self.sharded.values():
            weight.grad = None

    def present_gradients(self) -> dict[str, Tensor]:
        return {name: weight.grad for name, weight in self.sharded.items() if weight.grad is not None}

    def all_weights(self) -> list[Tensor]:
        return list(self.fsdp.weights.values())

    def original_weights(self) -> dict[str, Tensor]:
        return self.origins.read(self.sharded)

    def _backward(self, batch: MicroBatch, terms: int, detailed: bool, last: bool) -> Loss:
        share, by_term = self.applied.loss(list(batch), terms, detailed)
        share = share * 0 if isinstance(batch, DummyBatch) else share
        if share.requires_grad:  # otherwise the check will report no gradient
            with backward_on_this_thread():
                self.scaler.scale(share).backward()
        return Loss(share, by_term)

    def _norm(self) -> Tensor:
        """The norm of the whole gradient, in which the weights that every rank holds count once."""
        replicated = set(self.fsdp.replicated)

        def square(of_replicated: bool) -> Tensor:
            own = (weight.grad for name, weight in self.weights.items() if (name in replicated) is of_replicated)
            norm = nn.utils.get_total_norm([gradient for gradient in own if gradient is not None and gradient.numel()])
            return norm.to(self.applied.device, torch.float32) ** 2

        dist.all_reduce(of_shards := square(of_replicated=False))
        return (of_shards + square(of_replicated=True)).sqrt()


def init_process_group(rank: Rank, device: DeviceKind) -> None:
    on_gpu = device is DeviceKind.cuda
    if on_gpu:
        visible = torch.cuda.device_count()
        if visible < rank.local_size:
            raise Unsupported(f"{rank.local_size} processes need a GPU each, and {visible} can be seen")
        torch.cuda.set_device(rank.local_number)
    else:
        torch.set_num_threads(max(1, torch.get_num_threads() // rank.local_size))
    backend = "nccl" if on_gpu else "gloo"
    dist.init_process_group(backend, rank.init_method, rank=rank.number, world_size=rank.size)

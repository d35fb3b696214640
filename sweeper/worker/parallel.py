"""One process's part in a cell that has several. The step stays the same examples, dealt out among them."""

from contextlib import nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from sweeper.config.settings import DeviceKind
from sweeper.config.workload import Optimizer
from sweeper.errors import Unsupported
from sweeper.setups.budget import deal
from sweeper.setups.recipe import Recipe
from sweeper.worker.ranks import Rank
from sweeper.worker.training import MicroBatch, Training, Vitals
from sweeper.workloads.task import Loss

T = TypeVar("T")


class Idle(list[Any]):
    """The micro-batch of a process that was dealt nothing. It still has to join the others' exchange."""


class ParallelTraining(Training):
    def __init__(self, recipe: Recipe, settings: Optimizer, may_skip_weights: bool) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.leads = self.rank == 0
        self.ddp = DistributedDataParallel(
            _Losing(recipe), broadcast_buffers=False, init_sync=False, find_unused_parameters=may_skip_weights
        )
        super().__init__(recipe, settings)
        recipe.proofs.append(f"parallel: {self.size} processes exchanged gradients through {dist.get_backend()}")

    def step(self, examples: list[Any]) -> Vitals:
        vitals = super().step(examples)
        dist.all_reduce(vitals.loss)
        return vitals

    def split(self, examples: list[Any], brimful: bool = False) -> list[MicroBatch]:
        mine = deal(examples, self.size)[self.rank]
        return self.recipe.split(mine, brimful) if mine else [Idle([min(examples, key=len)])]

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def _backward(self, batch: MicroBatch, terms: int, detailed: bool, last: bool) -> Loss:
        with nullcontext() if last else self.ddp.no_sync():
            share, by_term = self.ddp(list(batch), terms, detailed)
            share = share * 0 if isinstance(batch, Idle) else share
            self.scaler.scale(share * self.size).backward()  # DDP takes the mean, and the shares must add up
        return Loss(share, by_term)


class _Losing(nn.Module):
    """DDP has to see the whole forward pass, and ours ends outside the model."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.model, self.recipe = recipe.model, recipe

    def forward(self, batch: MicroBatch, terms: int, detailed: bool) -> tuple[Tensor, Tensor | None]:
        loss = self.recipe.loss(batch, terms, detailed)
        return loss.share, loss.terms


def join(rank: Rank, device: DeviceKind) -> None:
    if on_gpu := device is DeviceKind.cuda:
        if (visible := torch.cuda.device_count()) < rank.size:
            raise Unsupported(f"{rank.size} processes need a GPU each, and {visible} can be seen")
        torch.cuda.set_device(rank.number)
    else:
        torch.set_num_threads(max(1, torch.get_num_threads() // rank.size))
    backend = "nccl" if on_gpu else "gloo"
    dist.init_process_group(backend, f"file://{rank.store}", rank=rank.number, world_size=rank.size)

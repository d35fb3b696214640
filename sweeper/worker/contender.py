"""One process of one cell in a rematch."""

from functools import cached_property, partial
from typing import Any

import torch

from sweeper.records.config.setup import Strategy
from sweeper.records.manifest import Job
from sweeper.records.results import Result
from sweeper.worker.building import build
from sweeper.worker.parallel import join
from sweeper.worker.ranks import Rank
from sweeper.worker.timing import Stopwatch
from sweeper.worker.training import Training


class Contender:
    def __init__(self, job: Job, steps: list[list[Any]], rank: Rank, park: bool) -> None:
        """With `park`, it waits for its turns in the host's memory."""
        self.job, self.steps, self.rank, self.park = job, steps, rank, park
        self.away = False

    @cached_property
    def stopwatch(self) -> Stopwatch:
        """Made in the first turn, so that no two contenders fill the device at once."""
        if self.job.cell.choice.setup.parallel.strategy is not Strategy.none:
            join(self.rank, self.job.prepared.machine.kind)
        stopwatch = Stopwatch(build(self.job)[0])
        stopwatch.time(self.steps)
        return stopwatch

    @cached_property
    def berths(self) -> list[tuple[torch.UntypedStorage, torch.UntypedStorage]]:
        """Each storage, and its place on the host. Pinned and kept: fresh pages would take seconds a turn."""
        training = self.stopwatch.training
        on_host = partial(torch.empty, dtype=torch.uint8, pin_memory=training.recipe.device.type == "cuda")
        return [(storage, on_host(storage.nbytes()).untyped_storage()) for storage in _storages(training)]

    def take_turn(self, indices: range) -> Result:
        stopwatch, steps = self.stopwatch, [self.steps[index % len(self.steps)] for index in indices]
        for storage, berth in self.berths if self.away else ():
            storage.resize_(berth.nbytes())
            storage.copy_(berth)
        if stopwatch.training.recipe.device.type == "cuda":
            stopwatch.time(steps[:1])  # takes back the memory that was given up
        seconds = sum(stopwatch.time(steps))
        # The tensors stay and their storage goes: DDP would lose its hooks on a weight that changed device.
        for storage, berth in self.berths if self.park else ():
            berth.copy_(storage)
            storage.resize_(0)
        self.away = self.park
        torch.cuda.empty_cache()
        return Result("ok", total_s=seconds)


def _storages(training: Training) -> list[torch.UntypedStorage]:
    """Of the weights and the optimizers' moments. ZeRO keeps its own in an inner optimizer."""
    states = (state for each in training.optimizers for state in getattr(each, "optim", each).state.values())
    moments = [value for state in states for value in state.values() if getattr(value, "ndim", 0)]
    storages = (tensor.untyped_storage() for tensor in (*training.recipe.model.parameters(), *moments))
    return list({storage.data_ptr(): storage for storage in storages}.values())

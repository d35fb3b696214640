"""A user's trainer that is about to run its first epoch, and from there, the cell's loop."""

import time
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

import safetensors.numpy

from sweeper.cell.seeding import seed_trainable
from sweeper.errors import Unsupported
from sweeper.loops.script import recorded
from sweeper.loops.script.batches import Batch, fetch
from sweeper.loops.script.epochs import Epoch
from sweeper.loops.script.loop import ScriptLoop
from sweeper.loops.script.replay import LogProbs
from sweeper.loops.script.setups import Placement
from sweeper.loops.trainer.steps import models_of
from sweeper.records import Folder, Job, Steps
from sweeper.records.script import NOT_REPEATED


@dataclass
class Started:
    job: Job
    folder: Folder
    trainer: Any
    epoch: Epoch
    placement: Placement
    weights: str  # their checksum, before any setup was applied
    ready_s: float  # since the command started
    seen: set[int]  # the indices of the batches that this process has run, in this cell or in earlier ones

    def fetch_steps(self) -> Steps:
        """The workload's steps, as batches. They must be what the survey saw."""
        assert self.job.prepared.script
        if self.weights != self.job.prepared.script.weights:
            raise Unsupported(NOT_REPEATED["weights"])
        steps = self.folder.read_steps(self.job.prepared.id)
        if steps.rollouts:
            self.epoch.loader = recorded.as_loader(steps.rollouts, self.trainer.args.device)
        groups = [steps.check, steps.later, *steps.timed]
        wanted = {item.index: item for group in groups for item in group}
        with closing(fetch(self.epoch.loader, self.trainer.args.seed)) as batches:
            numbered = enumerate(islice(batches, max(wanted) + 1))
            found = {index: batch for index, batch in numbered if index in wanted}
        if any(index not in found or found[index].as_item(index).digest != wanted[index].digest for index in wanted):
            raise Unsupported(NOT_REPEATED["batches"])
        self.seen.update(wanted)
        checked, later, *timed = ([found[item.index] for item in group] for group in groups)
        return Steps(checked, later, timed, steps.lengths)

    def loop(self) -> ScriptLoop:
        """The trainer as it is, for a survey."""
        return ScriptLoop(self.job, self.trainer, self.epoch, self.placement, self._log_probs())

    def cell_loop(self, steps: Steps) -> ScriptLoop:
        """The trainer on the weights that all cells start from, after its start-up check."""
        loop = self.loop()
        workload = self.job.prepared.workload
        seed_trainable(self.trainer.model, workload.seed, workload.opened_std, loop.origins)
        began = time.monotonic()
        loop.warm_up([*steps.later, *steps.check])
        loop.ready_s = self.ready_s + time.monotonic() - began
        loop.initial_weights = self.weights
        loop.unseen = self._unseen_steps
        return loop

    def _unseen_steps(self, count: int, size: int) -> list[list[Batch]]:
        """Steps of `size` batches that this process has not run, so that no earlier cell has warmed their caches."""
        whole_run = self.trainer.args.gradient_accumulation_steps * self.trainer.state.max_steps
        with closing(fetch(self.epoch.loader, self.trainer.args.seed)) as batches:
            numbered = enumerate(islice(batches, whole_run))
            found = dict(islice((each for each in numbered if each[0] not in self.seen), count * size))
        self.seen.update(found)
        unseen = list(found.values())
        return [unseen[start : start + size] for start in range(0, len(unseen) - size + 1, size)]

    def _log_probs(self) -> LogProbs:
        job = self.job
        script = self.job.prepared.script
        setup = self.job.cell.choice.setup
        reference = {}
        if script and script.replays and job.cell.id != job.reference:
            reference = safetensors.numpy.load_file(self.folder.cell(job.reference).log_probs)
        return LogProbs(models_of(self.trainer), reference, exact=setup == setup.twin())

"""One cell of a user's command, from top to bottom: fetch, check, probe memory, time, and check again."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import safetensors.numpy
import torch

from sweeper.errors import Unsupported
from sweeper.integrations import sharding, step
from sweeper.integrations.run import models_of
from sweeper.options.checkpointing import CheckpointMode
from sweeper.options.precision import Precision
from sweeper.options.setup import Setup
from sweeper.records import Fingerprints, Folder, Job, Result, Sketches, Steps, files
from sweeper.takeover.batches import Batch, fetch
from sweeper.takeover.longest import longest_batches
from sweeper.takeover.replay import LogProbs
from sweeper.takeover.training import Epoch, TrainerTraining
from sweeper.worker import check, machine, memory, updates
from sweeper.worker.build import seed_trainable
from sweeper.worker.cell import proofs_of, time_steps
from sweeper.worker.oom_fallbacks import OomFallbacks
from sweeper.worker.sketch import checksum
from sweeper.worker.timing import RetimedCell
from sweeper.workloads.applied import backward_on_this_thread

T = TypeVar("T")

NOT_REPEATED = (
    "it builds different {} each time, although Python, NumPy and torch are seeded, so no two cells could be compared. "
    "Look for a generator that seeds itself, such as np.random.default_rng() or a seed from the clock"
)


@dataclass
class Started:
    """A user's trainer that is about to run its first epoch."""

    job: Job
    folder: Folder
    trainer: Any
    epoch: Epoch
    weights: str  # their checksum, before any setup was applied
    ready_s: float  # since the command started

    def fetch_steps(self) -> tuple[Steps, list[Batch]]:
        """The workload's steps, and the run's own first one, as batches. They must be what the survey saw."""
        assert self.job.prepared.script
        if self.weights != self.job.prepared.script.weights:
            raise Unsupported(NOT_REPEATED.format("weights"))
        steps, accumulation = self.folder.read_steps(self.job.prepared.id), self.job.prepared.script.accumulation
        groups = [steps.check, steps.later, *steps.timed]
        wanted = {item.index: item for group in groups for item in group}
        with closing(fetch(self.epoch.loader, self.trainer.args.seed)) as batches:
            numbered = enumerate(islice(batches, max(accumulation, max(wanted) + 1)))
            found = {index: batch for index, batch in numbered if index in wanted or index < accumulation}
        if any(index not in found or found[index].as_item(index).digest != wanted[index].digest for index in wanted):
            raise Unsupported(NOT_REPEATED.format("batches"))
        checked, later, *timed = ([found[item.index] for item in group] for group in groups)
        first = [batch for index, batch in found.items() if index < accumulation]
        return Steps(checked, later, timed, steps.lengths), first

    def training(self, first_step: list[Batch]) -> TrainerTraining:
        """The trainer after the start-up check, on the batches that the real run will give that check."""
        training, workload = TrainerTraining(self.trainer, self.epoch), self.job.prepared.workload
        if training.run:
            began = time.monotonic()
            training.run.start([batch.inputs for batch in first_step])
            training.startup_check_s = time.monotonic() - began
            _require_applied(self.job, training.run.failed)
        seed_trainable(self.trainer.model, workload.seed, workload.opened_std)
        return training


def measure(started: Started) -> Result:
    job, place = started.job, started.folder.cell(started.job.cell.id)
    cell, workload, script = job.cell, job.prepared.workload, job.prepared.script
    assert script
    announce: Callable[[str], object] = place.phase.write_text
    result = Result("ok", machine=machine.of_job(job))
    steps, first_step = started.fetch_steps()

    announce("checking")
    training = started.training(first_step)
    applied, start = training.applied, updates.snapshot(training)
    training.may_split = cell.choice.is_script and not (cell.timing or script.own_step or cell.ranks > 1)
    fallbacks, log_probs = OomFallbacks(training, workload.step_tokens or 0), _log_probs(started)

    def attempt(work: Callable[..., T], *args: Any) -> T:
        def seeded() -> T:
            torch.manual_seed(workload.seed)
            with _without_neftune(started.trainer.model), applied.checking():
                return work(training, *args)

        return seeded() if cell.timing or cell.ranks > 1 else fallbacks.attempt(seeded)

    def checked_step(name: str, batches: list[Batch]) -> tuple[Sketches, str]:
        training.around_backward = partial(log_probs.of_step, name) if script.replays else nullcontext
        sketches = attempt(check.checked_step, batches)
        training.around_backward, sketches.token_losses = nullcontext, log_probs.flat(name)
        return sketches, checksum(training.gradients(), applied.device)

    def later_step() -> tuple[Sketches, str]:
        training.discard()
        updates.perturb(training, start, workload.seed)
        return checked_step("later", steps.later)

    first, first_sum = checked_step("first", steps.check)
    result.startup_s = started.ready_s + training.startup_check_s + training.backward_s
    result.proofs, result.left_out = proofs_of(training), dict(started.trainer.applied.left_out)
    # The user's own step may keep state, such as a running mean, which the timed steps would move in this cell alone.
    early = later_step() if any(step.users_code(started.trainer)) else None
    if cell.timing:
        _time(started, training, steps, result, announce)
    announce("checking again")
    later, later_sum = early or later_step()
    contents = {place.sketches: first.to_bytes(), place.later_sketches: later.to_bytes()}
    if cell.id == job.reference:
        result.noise = attempt(check.rounding_noise, steps.later, later)
        if script.replays:
            contents[place.log_probs] = safetensors.numpy.save(log_probs.recorded())

    for path, content in contents.items() if training.is_main_rank else ():
        files.write_bytes(path, content)
    result.fingerprints = Fingerprints(started.weights, job.prepared.examples, files.digest(first_sum, later_sum))
    result.stand_ins, result.uncovered = applied.checks.errors, list(fallbacks.uncovered.values())
    result.proofs += fallbacks.taken
    result.warnings += [warning for change in applied.changes.values() for warning in change.warnings()]
    if cell.parent and result.memory and training.our_step and not sharding.shards(started.trainer):
        longest = max(training.examples_in(steps.check), key=len, default=None)
        result.memory.kept_gb_per_token = memory.kept_gb_per_token(training, longest) if longest else None
    return result


def retimed(started: Started, offload: bool) -> RetimedCell:
    steps, first_step = started.fetch_steps()
    return RetimedCell(partial(started.training, first_step), steps.timed, offload)


def _time(
    started: Started, training: TrainerTraining, steps: Steps, result: Result, announce: Callable[[str], object]
) -> None:
    training.discard()
    training.step(steps.later)  # which makes the optimizer's state
    run_worst = partial(_run_worst_batches, started, training, steps)
    speed = time_steps(started.job, training, steps.timed, run_worst, result, announce)
    # Of the first checked step, the real run has only what happens once, such as compilation.
    computing_s = sum(map(len, steps.check)) / speed.tokens_per_s
    result.startup_s = max(started.ready_s + training.startup_check_s, (result.startup_s or 0) - computing_s)


def _run_worst_batches(started: Started, training: TrainerTraining, steps: Steps) -> None:
    """Run a batch of the data's longest examples, and with our step, the fullest micro-batches that they can make."""
    script, applied = started.job.prepared.script, training.applied
    assert script
    seen = [batch for group in (steps.check, steps.later, *steps.timed) for batch in group]
    rows = [item.index for item in steps.lengths]
    worst, *padded = longest_batches(started.epoch.loader, rows) if rows else [max(seen, key=lambda batch: batch.size)]
    spared = applied.setup.checkpointing.mode is CheckpointMode.above and worst.padded > applied.setup.threshold_tokens
    if spared and not training.our_step:
        raise Unsupported("no batch of this trainer's can be made to lie at the threshold; try checkpointing=partial")
    # A small batch goes first, so that the others meet gradients that are already there.
    training.backward([[steps.later[0], worst, *padded]])
    examples = sorted(training.examples_in([*seen, worst]), key=len) if training.our_step else []
    fullest = applied.worst_batches(examples, script.accumulation * worst.padded) if examples else []
    if (run := training.run) and run.our_step and run.sharded:
        sharding.run_batches(started.trainer, run.own_step, applied, fullest, torch.tensor(len(worst)))
    else:
        for batch in fullest:
            with backward_on_this_thread():
                applied.loss(batch, sum(example.labels for example in batch)).share.backward()
    training.discard()


def _require_applied(job: Job, failed: dict[str, str]) -> None:
    """A cell is named after its options, so one that it asks for must run. A default that cannot is only left out."""
    setup = job.cell.choice.setup
    defaults = {group: option.resolve(job.prepared.context(setup)) for group, option in Setup().options.items()}
    defaults["precision"] = Precision(setup.precision.dtype)  # the trainer's own autocast gives that much
    for group, why in failed.items():
        if setup.options[group] != defaults.get(group):
            raise Unsupported(f"{group}: {why}")


def _log_probs(started: Started) -> LogProbs:
    job, setup = started.job, started.job.cell.choice.setup
    replays = job.prepared.replayed and job.cell.id != job.reference
    reference = safetensors.numpy.load_file(started.folder.cell(job.reference).log_probs) if replays else {}
    return LogProbs(models_of(started.trainer), reference, exact=setup == setup.twin())


@contextmanager
def _without_neftune(model: Any) -> Iterator[None]:
    """Switch NEFTune's noise off, as checked steps do dropout: its values depend on the dtype."""
    noisy = {module: module.neftune_noise_alpha for module in model.modules() if "neftune_noise_alpha" in vars(module)}
    try:
        for module in noisy:
            module.neftune_noise_alpha = 0
        yield
    finally:
        for module, alpha in noisy.items():
            module.neftune_noise_alpha = alpha

"""A cell in a loop that the script owns. It is a generator, and the script takes one step at each `yield`.

After the two steps in which the loop is found come one for the start-up check, two checked ones, and the timed ones.
"""

import math
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack
from typing import Any, NoReturn, TypeVar

import torch
from torch import nn

from sweeper.cell import memory
from sweeper.cell.seeding import seed_trainable
from sweeper.cell.timing import CpuContention
from sweeper.cell.updates import perturbing_factors
from sweeper.config import TIMED_STEPS
from sweeper.errors import Unsupported
from sweeper.loops import commands
from sweeper.loops.loaders import Loaders
from sweeper.loops.metering import Meter
from sweeper.loops.sizes import Sizes
from sweeper.loops.tuner import graphs_of, sizes_of
from sweeper.loops.watched import casting, models, survey
from sweeper.loops.watched.discovery import Sighting
from sweeper.loops.watched.holding import Holding, same_noise
from sweeper.loops.watched.recording import Recording
from sweeper.loops.watched.steps import WatchedSteps
from sweeper.loops.watched.watcher import BackwardRequest, Watcher
from sweeper.models.dropout import without_dropout
from sweeper.models.traversal import hooks_backward_pass, optimized_weights
from sweeper.records import Fingerprints, Folder, Job, Result, Speed, Steps, files
from sweeper.records.trainings import Trial
from sweeper.runtime import machine, ranks
from sweeper.shadow.shadow import Terms
from sweeper.step_times import as_passes

T = TypeVar("T")
Program = Generator[None, None, T]

UNTIMED_STEPS = 5
LEAST_PASS_S, MOST_TIMES_MORE = 0.25, 8  # on a GPU, quick steps are timed in larger numbers
SHARDED = "its own loop shards the model, or needs several processes. `sweeper run --` can tune that as it trains"


class WatchedCell:
    def __init__(
        self,
        job: Job,
        folder: Folder,
        steps: Steps | None,
        watcher: Watcher,
        holding: Holding,
        advance: Callable[[Callable[[], Result | None]], None],
        start_time: float,
    ) -> None:
        """`steps` are the survey's. `advance` runs our work, and never returns once that fails or gives a result."""
        self.job = job
        self.folder = folder
        self.surveyed = steps
        self._watcher = watcher
        self._holding = holding
        self._advance = advance
        self._start_time = start_time
        self._recording: Recording | None = None
        self._place = folder.cell(job.cell.id)

    def begin(self, sighting: Sighting) -> None:
        self._edge = sighting.optimizers[0]
        self._program = self._measure(sighting)
        self._advance(self._next)

    def before_update(self, optimizer: Any) -> None:
        self.steps.before_update(optimizer)

    def after_update(self, optimizer: Any) -> None:
        self.steps.after_update()
        if self._recording:
            self._recording.after_update(optimizer)
        if optimizer is self._edge:
            self._advance(self._next)

    def backward(self, request: BackwardRequest) -> Any:
        if self._recording:
            self._recording.before_backward(request.roots)
        return self.steps.backward(request)

    def close(self) -> None:
        self._advance(_refuse_new_optimizer)

    def _next(self) -> Result | None:
        try:
            return next(self._program)
        except StopIteration as end:
            return end.value

    def _measure(self, sighting: Sighting) -> Program[Result]:
        job = self.job
        found = models.all_models(sighting)
        why = models.why_as_written(sighting, found)
        if why:
            raise Unsupported(f"{why}, so it could only run as it is written")
        self.outline = outline = models.outline_of(sighting, models.worth_a_shadow(found))
        if outline.is_sharded or ranks.count() > 1:
            raise Unsupported(SHARDED)
        commands.require_device(outline.device, job)
        self.beginning = survey.Beginning.of(outline, models.first_batches(sighting, found[0]))
        if job.prepared.script and self.surveyed:
            self.beginning.require_same(job.prepared.script, self.surveyed)
        if not job.cell.timing:
            is_plain = job.cell.choice.is_script
            found = casting.cast(found, sighting.optimizers, job.cell.choice.setup, outline.precision, is_plain)
        self._put_setup(models.worth_a_shadow(found))
        if "survey" in job.cell.roles:
            return Result("ok") if self.surveyed else (yield from self._survey())

        result = Result("ok", machine=machine.of_job(job))
        yield from self._check(nn.ModuleList(model.entry for model in found), sighting.optimizers, result)
        self._holding.close()
        if job.cell.timing:
            yield from self._time(result)
        result.left_out = self._left_out()
        return result

    def _put_setup(self, found: list[models.Model]) -> None:
        job = self.job
        cell = self.job.cell
        has_setup = not (commands.is_as_written(job) or cell.choice.is_script)
        setup = cell.choice.setup
        is_twin = "twin" in cell.roles
        if has_setup:
            setup.require_support(job.prepared.context(setup, in_cell=True, is_twin=is_twin))
        terms = Terms(setup, print, job.check, facts={"timed": bool(cell.timing), "is_twin": is_twin})
        self.steps = WatchedSteps(found, terms, self._watcher.suspended, recovers=False)
        self.steps.is_on = has_setup
        self._loaders = Loaders(helps=False)
        self._meter = Meter(self.outline.device)

    def _survey(self) -> Program[Result]:
        """It takes fewer steps than a cell, unless the script has said that it has enough."""
        timing = self.job.cell.timing
        kind = self.job.prepared.machine.kind
        assert timing
        timed = timing.steps or TIMED_STEPS[kind]
        steps = []
        seconds = []
        for _ in range(UNTIMED_STEPS - 2 + timed * (1 + timing.passes)):
            batches, step_s = yield from self._step()
            steps.append(batches)
            seconds.append(step_s)
        if self.outline.device.type == "cuda":
            timed *= min(MOST_TIMES_MORE, math.ceil(LEAST_PASS_S / (timed * min(seconds))))
        if self.outline.steps:
            timed = max(1, min(timed, (self.outline.steps - UNTIMED_STEPS - 1) // (1 + timing.passes)))
        self.folder.write_steps(self.job.prepared.id, self.beginning.as_steps(timed))
        seen = list(filter(None, steps))
        return Result(
            "ok", survey=survey.describe(self.job, self.outline, self.beginning.weights, seen, self._loaders.notes())
        )

    def _check(self, model: nn.Module, optimizers: list[Any], result: Result) -> Program[None]:
        job = self.job
        workload = self.job.prepared.workload
        self._place.phase.write_text("checking")
        weights = _named(model, optimizers)
        seed_trainable(model, workload.seed, workload.opened_std)
        self._holding.forget()
        recordings = []
        # Finding the noise takes more backward passes, which the script's hooks would see.
        finds_noise = job.cell.id == job.reference and not hooks_backward_pass(model)
        with ExitStack() as stack:
            stack.enter_context(without_dropout(model))
            cudnn: Any = torch.backends.cudnn
            stack.callback(setattr, cudnn, "allow_tf32", cudnn.conv.fp32_precision == "tf32")
            cudnn.allow_tf32 = False
            for index in range(3):
                self._recording = Recording(weights, finds_noise and index == 2)
                if index == 2:
                    _perturb(weights, workload.seed)
                    self._holding.forget()
                with same_noise(workload.seed + index):
                    yield from self._step()
                recordings.append(self._recording)
                result.startup_s = result.startup_s or time.time() - self._start_time
        self._recording = None
        _, first, later = recordings
        self._left_out()
        result.proofs = list(self.steps.shadow.proofs)
        result.noise = later.noise() if later.finds_noise else {}
        contents = first.sketches().to_bytes(), later.sketches().to_bytes()
        files.write_bytes(self._place.sketches, contents[0])
        files.write_bytes(self._place.later_sketches, contents[1])
        repeated = files.digest(*(content.hex() for content in contents))
        result.fingerprints = Fingerprints(self.beginning.weights, job.prepared.examples, repeated)

    def _time(self, result: Result) -> Program[None]:
        """No step comes twice, so each counts as a pass, with its time scaled to the mean step's size."""
        timing = self.job.cell.timing
        script = self.job.prepared.script
        device = self.outline.device
        assert timing
        assert script
        assert self.surveyed
        memory.reset_peak(device)
        contention = CpuContention()
        usual = Trial(None)
        unusual = Trial(None)  # the steps that have warmed up, captured, compiled or evaluated
        tokens = padded = 0
        for index in range(1 + timing.passes):
            self._place.phase.write_text(f"timing pass {index}" if index else "warming up")
            for _ in self.surveyed.timed:
                graphs = graphs_of(self.steps)
                batches, seconds = yield from self._step()
                size = max(1, sum(sizes_of(batches)))
                alike = usual if index and batches and graphs == graphs_of(self.steps) else unusual
                alike.tokens.append(size)
                alike.seconds.append(seconds)
                tokens += size
                padded += max(size, Sizes.of(batches).step)
        step_tokens = max(1, round(script.step_tokens))
        passes = as_passes(usual if usual.seconds else unusual, step_tokens)
        padding = 0 if self.steps.dispatchers[0].has_packed else 1 - tokens / padded
        result.speed = Speed([step_tokens], [unusual.seconds[0]], passes, padding)
        result.speed.crowded = contention.seen()
        result.memory = memory.peak(device)
        lives = [shadow.live for shadow in self.steps.shadows if shadow.live]
        result.memory.allocated_gb += sum(live.applied.pooled_bytes for live in lives) / 1e9
        if not all(weight.isfinite().all() for weight in optimized_weights(self.outline.optimizer)):
            result.faults["training"] = "a weight is NaN or inf after the timed steps"

    def _step(self) -> Program[tuple[list[Any], float]]:
        """Returns the main model's batches and the seconds. With an evaluation in it, a step has no batches."""
        self._meter.start()
        yield
        seconds = self._meter.stop()
        batches, has_evaluated = self.steps.end_step()
        return [] if has_evaluated else batches, seconds

    def _left_out(self) -> dict[str, str]:
        if not self.steps.is_on:
            return {}
        commands.require_own_options(self.job, self.steps.failed)
        return self.steps.left_out


def _named(model: nn.Module, optimizers: list[Any]) -> dict[str, Any]:
    """The trained weights. One that is in no model, such as a learnt temperature, is named by its place."""
    names: dict[Any, str] = {weight: name for name, weight in model.named_parameters()}
    weights = dict.fromkeys(weight for optimizer in optimizers for weight in optimized_weights(optimizer))
    return {names.get(weight, f"weight {index}"): weight for index, weight in enumerate(weights)}


@torch.no_grad()
def _perturb(weights: dict[str, Any], seed: int) -> None:
    """Alike in every cell, so that a stale copy of a weight shows."""
    for name, weight in weights.items():
        weight.copy_(weight * perturbing_factors(name, weight, seed))


def _refuse_new_optimizer() -> NoReturn:
    raise Unsupported("it changes its optimizer within its first steps. `sweeper run --` can tune that as it trains")

"""One cell, from top to bottom: start, check, update, probe memory, time, and check again."""

import hashlib
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import safetensors.numpy
import torch

from sweeper.cell import caches, check, memory, randomness, updates
from sweeper.cell.loop import Arrangement, Loop
from sweeper.cell.oom_fallbacks import OomFallbacks, room_gb
from sweeper.cell.profile import time_shares
from sweeper.cell.routing import Routing
from sweeper.cell.sketch import checksum
from sweeper.cell.timing import Stopwatch
from sweeper.errors import Unsupported
from sweeper.records import Fingerprints, Folder, Job, Result, Sketches, Steps, files
from sweeper.runtime import machine

T = TypeVar("T")

# Makes the cell's loop, and the workload's steps as that loop takes them. Closing the stack undoes it for the process.
Start = Callable[[ExitStack], tuple[Loop, Steps]]


def measure(job: Job, folder: Folder, start: Start) -> Result:
    with ExitStack() as cleanup:
        folder.cell(job.cell.id).phase.write_text("loading")
        loop, steps = start(cleanup)
        if "preview" in job.cell.roles:
            return _speed_alone(job, folder, loop, steps)
        return _Cell(job, folder, loop, steps).measure()


def _speed_alone(job: Job, folder: Folder, loop: Loop, steps: Steps) -> Result:
    """A preview cannot win, so it is neither checked nor probed for its memory."""
    assert job.cell.timing
    announce = folder.cell(job.cell.id).phase.write_text
    speed = Stopwatch(loop).measure(steps.timed, job.cell.timing, announce, job.cell.give_up_s)
    return Result("ok", speed=speed, machine=machine.of_job(job))


class _Cell:
    def __init__(self, job: Job, folder: Folder, loop: Loop, steps: Steps) -> None:
        self.job = job
        self.loop = loop
        self.steps = steps
        self.place = folder.cell(job.cell.id)
        self.seed = job.prepared.workload.seed
        self.is_reference = job.cell.id == job.reference
        self.runs_user_code = loop.applied.setup.runs_user_code
        self.result = Result("ok", machine=machine.of_job(job))
        self.checksums: list[str] = []  # of all that a second, deterministic run must repeat
        self.start_weights = updates.snapshot(loop)

        recorded = None
        if job.prepared.model.experts and not self.is_reference:
            recorded = safetensors.numpy.load_file(folder.cell(job.reference).routing)
        self.routing = Routing(loop.applied, loop.applied.setup.precision.exact, recorded, loop.origins.modules)
        self.fallbacks = OomFallbacks(loop, job.prepared.workload.step_tokens or 0)
        if job.cell.choice.setup.parallel.processes > 1 and not job.cell.timing and loop.applied.device.type == "cuda":
            self.fallbacks.anticipate(job.prepared.model, room_gb(job))

    def measure(self) -> Result:
        loop = self.loop
        result = self.result
        self._announce("checking")
        first = self._checked_step("first", self.steps.check)
        self.checksums.append(checksum(loop.gradients(), loop.applied.device))
        result.left_out = loop.left_out()
        result.proofs = proofs_of(loop)
        self._check_update()
        self._check_packing()
        result.startup_s = loop.startup_s(self.steps, None)

        # The timed steps would move a step's own state in this cell, and not in the reference.
        later = self._check_later() if loop.keeps_state else None
        if self.job.cell.timing:
            self._time()
        later = later or self._check_later()

        self._save(first, later)
        result.left_out = loop.left_out()
        result.fingerprints = Fingerprints(
            loop.initial_weights, loop.fingerprint(self.steps), files.digest(*self.checksums)
        )
        result.stand_ins = loop.applied.checks.errors
        result.uncovered = list(self.fallbacks.uncovered.values())
        result.proofs += self.fallbacks.taken
        result.warnings += [warning for change in loop.applied.changes.values() for warning in change.warnings()]
        longest = loop.longest_example(self.steps) if self.job.cell.parent else None
        if longest and result.memory:
            result.memory.kept_gb_per_token = memory.kept_gb_per_token(loop, longest)
        return result

    def _check_update(self) -> None:
        """A plain cell that is not timed is spared the optimizer's state, since no verdict rests on its update."""
        loop = self.loop
        cell = self.job.cell
        if cell.timing or self.runs_user_code or "control" in cell.roles:
            self.result.update = updates.checked_update(loop, self.start_weights)
            self.checksums.append(checksum(loop.weights, loop.applied.device))
        loop.discard()
        if not (cell.timing or cell.processes > 1 or self.runs_user_code):
            loop.reset_optimizers()  # no step follows, and the later check needs the room

    def _check_packing(self) -> None:
        applied = self.loop.applied
        if not (applied.setup.packed and "batching" in applied.changes):
            return
        examples = self.loop.model_examples(self.steps.check)
        if not examples:
            return
        found = check.packing_leak(self.loop, examples, self.job.prepared.model.experts)
        if found is None:
            self.result.proofs.append("batching: changing one packed example left its neighbours' losses unchanged")
        elif applied.setup.user_code:
            self.result.faults["packing"] = found
        else:
            raise Unsupported(found)

    def _time(self) -> None:
        """Add the cell's speed and peak memory to its result."""
        loop = self.loop
        cell = self.job.cell
        result = self.result
        timed = self.steps.timed
        assert cell.timing
        device = loop.applied.device
        stopwatch = Stopwatch(loop)

        def run_worst_batches() -> None:
            with loop.applied.unshared():
                loop.run_worst_batches(self.steps)

        self._announce("probing memory")
        loop.discard()
        memory.reset_peak(device)  # the optimizer's state exists by now
        run_worst_batches()
        result.speed = speed = stopwatch.measure(timed, cell.timing, self._announce, cell.give_up_s)
        peaks = loop.gather(memory.training_peak(loop, run_worst_batches))
        result.memory = max(peaks, key=lambda peak: peak.allocated_gb)
        result.rank_peaks_gb = [peak.allocated_gb for peak in peaks]
        result.startup_s = loop.startup_s(self.steps, speed)

        if cell.parent and device.type == "cuda" and not speed.stopped_early:
            speed.shares = time_shares(partial(loop.step, timed[0]), min(each[0] for each in speed.passes_s))
        flops = loop.step_flops([example for step in timed[: len(speed.step_tokens)] for example in step])
        if flops and not loop.applied.sharing:
            speed.flops_per_token = flops / sum(speed.step_tokens)
        fault = stopwatch.fault()
        if fault:
            result.faults["training"] = fault
        if stopwatch.late_graphs:
            result.warnings.append(
                f"{stopwatch.late_graphs} graphs were compiled in the timed passes; TORCH_LOGS=recompiles says why."
            )

    def _check_later(self) -> Sketches:
        """The later step, and what is measured beside it: the reference's noise, and the checks of the user's code."""
        loop = self.loop
        steps = self.steps
        result = self.result
        self._announce("checking again")
        loop.applied.with_mask = self.runs_user_code  # as in other trainers; the later step is sure to have padding
        variants = self._check_users_code() if self.runs_user_code else {}
        later = self._later_step(loop.later_arrangement(steps))
        later.variants = variants
        self.checksums.append(checksum(loop.gradients(), loop.applied.device))
        self.checksums += [hashlib.sha256(variant.to_bytes()).hexdigest() for variant in variants.values()]
        if self.is_reference:
            result.noise = self._attempt(check.rounding_noise, steps.later, later)
        if (self.is_reference or self.runs_user_code) and loop.weights:
            if loop.model_examples(steps.later):
                result.randomness = self._attempt(randomness.observe, steps, self.seed)
            result.dry_run = self._attempt(updates.dry_run)
        return later

    def _check_users_code(self) -> dict[str, Sketches]:
        loop = self.loop
        examples = self.steps.later
        variants = loop.variants(self.steps)
        if not variants:
            return {}
        same_shape = next(iter(variants.values())).arrange
        found = {}
        for name, variant in variants.items():
            for _ in range(variant.decoys):
                self._attempt(caches.decoy_step, examples, same_shape)
            found[name] = self._later_step(variant.arrange)

        def after_decoys(factors: list[float]) -> Sketches:
            for factor in factors:
                updates.perturb(loop, self.start_weights, self.seed)
                self._attempt(caches.decoy_step, examples, same_shape, factor)
            return self._later_step(same_shape)

        if loop.applied.setup.precision.exact and loop.weights:
            stale = caches.stale_after_small_move(after_decoys)
            if stale:
                self.result.faults["cache"] = stale
        updates.check_further(loop, self.result)
        return found

    def _later_step(self, arrange: Arrangement) -> Sketches:
        self.loop.discard()
        updates.perturb(self.loop, self.start_weights, self.seed)
        return self._checked_step("later", self.steps.later, arrange)

    def _checked_step(self, name: str, examples: list[Any], arrange: Arrangement | None = None) -> Sketches:
        compute = partial(self._attempt, partial(randomness.watched, check.checked_step), examples, arrange)
        with self.routing.during(name):
            return self.loop.checked(name, compute)

    def _attempt(self, work: Callable[..., T], *args: Any) -> T:
        """Compute something that is compared. An untimed cell of one process takes fallbacks until it fits."""

        def seeded() -> T:
            torch.manual_seed(self.seed)
            return work(self.loop, *args)

        with self.loop.checking():
            if self.job.cell.timing or self.job.cell.processes > 1:
                return seeded()
            return self.fallbacks.attempt(seeded)

    def _save(self, first: Sketches, later: Sketches) -> None:
        loop = self.loop
        contents = {self.place.sketches: first.to_bytes(), self.place.later_sketches: later.to_bytes()}
        if self.is_reference:
            loop.save_recordings(self.place)
            if self.job.prepared.model.experts:  # each rank of a sharded reference has seen its own examples
                choices = {key: table for each in loop.gather(self.routing.choices) for key, table in each.items()}
                contents[self.place.routing] = safetensors.numpy.save(choices)
        if loop.is_main_rank:
            for path, content in contents.items():
                files.write_bytes(path, content)

    def _announce(self, phase: str) -> None:
        self.place.phase.write_text(phase)


def proofs_of(loop: Loop) -> list[str]:
    """The evidence that each option has acted. Call it after a backward pass."""
    proofs = loop.applied.proofs
    if loop.gradients():  # otherwise there was no such pass, which the gradient check reports more clearly
        proofs += [proof for change in loop.applied.changes.values() for proof in change.prove_step()]
    fused = sum(bool(optimizer.defaults.get("fused")) for optimizer in loop.optimizers)
    if fused:
        proofs.append(f"fusion: {fused} of {len(loop.optimizers)} optimizers step in one kernel")
    return proofs

"""One cell, from top to bottom: build, check, update, probe memory, time, and check again."""

import hashlib
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import safetensors.numpy
import torch

from sweeper.errors import Unsupported
from sweeper.records import Fingerprints, Folder, Job, Result, Sketches, Speed, Steps, files, fingerprint
from sweeper.worker import arrangements, check, machine, memory, process, randomness, updates
from sweeper.worker.build import build
from sweeper.worker.oom_fallbacks import OomFallbacks, room_gb
from sweeper.worker.profile import time_shares
from sweeper.worker.routing import Routing
from sweeper.worker.sketch import checksum
from sweeper.worker.timing import Stopwatch
from sweeper.worker.training import Training
from sweeper.workloads.task import digested

T = TypeVar("T")


def measure(job: Job, folder: Folder) -> Result:
    with ExitStack() as cleanup:
        return _measure(job, folder, cleanup)


def _measure(job: Job, folder: Folder, cleanup: ExitStack) -> Result:
    cell, place, workload = job.cell, folder.cell(job.cell.id), job.prepared.workload
    announce: Callable[[str], object] = place.phase.write_text
    result = Result("ok", machine=machine.of_job(job))
    steps = folder.read_steps(job.prepared.id)

    announce("loading")
    training, weights = build(job, cleanup)
    applied, start = training.applied, updates.snapshot(training)
    routing = _routing(job, folder, training)
    fallbacks = OomFallbacks(training, workload.step_tokens or 0)
    if cell.processes > 1 and not cell.timing and applied.device.type == "cuda":
        fallbacks.anticipate(job.prepared.model, room_gb(job))

    def attempt(work: Callable[..., T], *args: Any) -> T:
        torch.manual_seed(workload.seed)
        work = partial(work, training, *args)
        with applied.checking():
            return work() if cell.timing or cell.processes > 1 else fallbacks.attempt(work)

    def later_step(arrange: arrangements.Arrangement) -> Sketches:
        updates.perturb(training, start, workload.seed)
        return attempt(partial(randomness.watched, check.checked_step), steps.later, routing, "later", arrange)

    announce("checking")
    first = attempt(partial(randomness.watched, check.checked_step), steps.check, routing, "first")
    sums = [checksum(training.gradients(), applied.device)]
    result.proofs = proofs_of(training)
    result.update = updates.checked_update(training, start)
    sums.append(checksum(training.weights, applied.device))
    if not (cell.timing or cell.processes > 1 or applied.setup.runs_user_code):
        training.reset_optimizers()  # no step follows, and the later check needs the room
    if applied.setup.packed and first.token_losses.size:
        _prove_no_leak(job, training, steps, result)
    result.startup_s = process.age_s()

    if cell.timing:
        run_worst = partial(memory.run_worst_batches, training, steps.lengths, workload.step_tokens or 0)
        speed = time_steps(job, training, steps.timed, run_worst, result, announce)
        timed = [example for step in steps.timed[: len(speed.step_tokens)] for example in step]
        if flops := applied.task.step_flops(applied.model, timed):
            speed.flops_per_token = flops / sum(speed.step_tokens)

    announce("checking again")
    users_code, is_reference = applied.setup.runs_user_code, cell.id == job.reference
    applied.with_mask = users_code  # as in other trainers; the later step is sure to have padding
    tokens, variants = workload.step_tokens or 0, {}
    if users_code:
        tokens += len(steps.lengths[-1]) // 2  # a step ends at the nearest boundary between examples
        for name, (decoys, arrange) in _variants(training, steps, tokens).items():
            for _ in range(decoys):
                attempt(_decoy_step, steps.later)
            variants[name] = later_step(arrange)
        updates.check_further(training, result)
    later = later_step(partial(arrangements.repeated, tokens))
    later.variants = variants
    sums.append(checksum(training.gradients(), applied.device))
    sums += [hashlib.sha256(variant.to_bytes()).hexdigest() for variant in variants.values()]
    if is_reference:
        result.noise = attempt(check.rounding_noise, steps.later, later)
    if (is_reference or users_code) and training.weights:
        result.randomness = attempt(randomness.observe, steps, workload.seed)
        result.dry_run = attempt(updates.dry_run)

    if routing and routing.recording:
        routing.merge(training.gather(routing.choices))
    if training.is_main_rank:
        files.write_bytes(place.sketches, first.to_bytes())
        files.write_bytes(place.later_sketches, later.to_bytes())
        if routing and routing.recording:
            files.write_bytes(place.routing, safetensors.numpy.save(routing.choices))
    seen = steps.check + steps.later
    examples = fingerprint(digested(applied.task, seen) if workload.own_task else seen)
    result.fingerprints = Fingerprints(weights, examples, files.digest(*sums))
    result.stand_ins, result.uncovered = applied.checks.errors, list(fallbacks.uncovered.values())
    result.proofs += fallbacks.taken
    result.warnings += [warning for change in applied.changes.values() for warning in change.warnings()]
    if cell.parent and result.memory:
        result.memory.kept_gb_per_token = memory.kept_gb_per_token(training, steps.lengths[-1])
    return result


def _variants(training: Training, steps: Steps, tokens: int) -> dict[str, tuple[int, arrangements.Arrangement]]:
    """The further forms of the later step that the user's code has to pass, each after so many decoy steps.

    The gaps between them are coprime, in steps and in micro-batches, so no periodic refresh of a cache precedes all.
    """
    count = 2 + max(training.gather(len(training.split(steps.check))))
    return {
        "after another of the same shape": (1, arrangements.fewest),
        "in a full micro-batch": (1, partial(arrangements.topped_up, tokens, len(steps.lengths[-1]))),
        "in several micro-batches": (2, partial(arrangements.accumulated, count)),
    }


def _decoy_step(training: Training, examples: list[Any]) -> None:
    """Fill any cache with what will be stale: other weights, and a micro-batch of the same shape in another order."""
    updates.displace(training)
    with randomness.without_dropout(training.applied.model):
        training.backward([arrangements.fewest(training, examples)[0][::-1]])
    training.discard()


def time_steps(
    job: Job,
    training: Training,
    steps: list[list[Any]],
    run_worst_batches: Callable[[], None],
    result: Result,
    announce: Callable[[str], object],
) -> Speed:
    """Add the cell's speed and peak memory to its result."""
    assert job.cell.timing
    applied, stopwatch = training.applied, Stopwatch(training)
    announce("probing memory")
    memory.reset_peak(applied.device)  # the optimizer's state exists by now
    run_worst_batches()
    result.speed = speed = stopwatch.measure(steps, job.cell.timing, announce, job.cell.give_up_s)
    peaks = training.gather(memory.training_peak(training, run_worst_batches))
    result.memory = max(peaks, key=lambda peak: peak.allocated_gb)
    result.rank_peaks_gb = [peak.allocated_gb for peak in peaks]
    if job.cell.parent and applied.device.type == "cuda" and not speed.stopped_early:
        speed.shares = time_shares(partial(training.step, steps[0]), min(each[0] for each in speed.passes_s))
    if fault := stopwatch.fault():
        result.faults["training"] = fault
    if graphs := stopwatch.late_graphs:
        result.warnings.append(f"{graphs} graphs were compiled in the timed passes; TORCH_LOGS=recompiles says why.")
    return speed


def proofs_of(training: Training) -> list[str]:
    """Call after a backward pass."""
    proofs = training.applied.proofs
    if training.gradients():  # otherwise there was no such pass, which the gradient check reports more clearly
        proofs += [proof for change in training.applied.changes.values() for proof in change.prove_step()]
    if fused := sum(bool(optimizer.defaults.get("fused")) for optimizer in training.optimizers):
        proofs.append(f"fusion: {fused} of {len(training.optimizers)} optimizers step in one kernel")
    return proofs


def _prove_no_leak(job: Job, training: Training, steps: Steps, result: Result) -> None:
    if not (found := check.packing_leak(training.applied, steps.check, job.prepared.model.experts)):
        result.proofs.append("batching: changing one packed example left its neighbours' losses unchanged")
    elif training.applied.setup.user_code:
        result.faults["packing"] = found
    else:
        raise Unsupported(found)


def _routing(job: Job, folder: Folder, training: Training) -> Routing | None:
    if not job.prepared.model.experts:
        return None
    recorded = None if job.cell.id == job.reference else safetensors.numpy.load_file(folder.cell(job.reference).routing)
    return Routing(training.applied.model, training.applied.setup.precision.exact, recorded, training.origins.modules)

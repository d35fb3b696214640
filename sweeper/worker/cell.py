"""One cell, from top to bottom: build, check, update, probe memory, time, and check again."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import psutil
import safetensors.numpy
import torch

from sweeper.errors import Unsupported
from sweeper.records import Fingerprints, Folder, Job, Result, Sketches, Steps, files, fingerprint
from sweeper.worker import check, machine, memory, updates
from sweeper.worker.build import build
from sweeper.worker.oom_fallbacks import OomFallbacks
from sweeper.worker.routing import Routing
from sweeper.worker.sketch import checksum
from sweeper.worker.timing import Stopwatch
from sweeper.worker.training import Training
from sweeper.workloads.task import digested


def measure(job: Job, folder: Folder) -> Result:
    cell, place, workload = job.cell, folder.cell(job.cell.id), job.prepared.workload
    announce: Callable[[str], object] = place.phase.write_text
    result = Result("ok", machine=machine.of_job(job))
    steps = folder.read_steps(job.prepared.id)

    announce("loading")
    training, weights = build(job)
    applied, start = training.applied, updates.snapshot(training)
    routing = _routing(job, folder, training)
    fallbacks = OomFallbacks(training, workload.step_tokens or 0)

    def checked(name: str, examples: list[Any], fill_tokens: int = 0) -> tuple[Sketches, str]:
        torch.manual_seed(workload.seed)
        work = partial(check.checked_step, training, examples, routing, name, fill_tokens)
        # One rank that retried would fall out of step with the others.
        sketches = work() if cell.timing or cell.processes > 1 else fallbacks.attempt(work)
        return sketches, checksum(training.gradients(), applied.device)

    announce("checking")
    first, first_sum = checked("first", steps.check)
    result.proofs = _proofs(training)
    result.update = updates.checked_update(training, start)
    updated_sum = checksum(training.weights, applied.device)
    if applied.setup.packed:
        _prove_no_leak(job, training, steps, result)
    result.startup_s = time.time() - psutil.Process().create_time()

    if cell.timing:
        _time(job, training, steps, result, announce)

    announce("checking again")
    updates.perturb(training, start, workload.seed)
    # In other trainers the user's code meets attention masks, so it gets one in the step that is sure to have padding.
    applied.with_mask = bool(applied.setup.user_code)
    later, later_sum = checked("later", steps.later, fill_tokens=workload.step_tokens or 0)
    if cell.id == job.reference:
        torch.manual_seed(workload.seed)
        result.noise = fallbacks.attempt(partial(check.rounding_noise, training, steps.later, later))

    if training.is_main_rank:
        files.write_bytes(place.sketches, first.to_bytes())
        files.write_bytes(place.later_sketches, later.to_bytes())
    if routing and routing.recording:
        files.write_bytes(place.routing, safetensors.numpy.save(routing.choices))
    seen = steps.check + steps.later
    examples = fingerprint(digested(applied.task, seen) if workload.own_task else seen)
    result.fingerprints = Fingerprints(weights, examples, files.digest(first_sum, updated_sum, later_sum))
    result.stand_ins, result.uncovered = applied.checks.errors, list(fallbacks.uncovered.values())
    result.proofs += fallbacks.taken
    result.warnings += [warning for change in applied.changes.values() for warning in change.warnings()]
    return result


def _time(job: Job, training: Training, steps: Steps, result: Result, announce: Callable[[str], object]) -> None:
    assert job.cell.timing
    assert job.prepared.workload.step_tokens
    applied, stopwatch = training.applied, Stopwatch(training)
    announce("probing memory")
    memory.reset_peak(applied.device)  # the optimizer's state exists by now
    memory.run_worst_batches(training, steps.lengths, job.prepared.workload.step_tokens)
    result.speed = speed = stopwatch.measure(steps.timed, job.cell.timing, announce, job.cell.give_up_s)
    result.memory = max(training.gather(memory.peak(applied.device)), key=lambda peak: peak.allocated_gb)
    timed = [example for step in steps.timed[: len(speed.step_tokens)] for example in step]
    if flops := applied.task.step_flops(applied.model, timed):
        speed.flops_per_token = flops / sum(speed.step_tokens)
    if fault := stopwatch.fault():
        result.faults["training"] = fault
    if graphs := stopwatch.late_graphs:
        result.warnings.append(f"{graphs} graphs were compiled in the timed passes; TORCH_LOGS=recompiles says why.")


def _proofs(training: Training) -> list[str]:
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
    return Routing(training.applied.model, training.applied.setup.precision.exact, recorded)

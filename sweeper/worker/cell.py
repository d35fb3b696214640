"""One cell, from top to bottom: build, check, update, probe memory, time, and check again."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import psutil
import safetensors.numpy
import torch

from sweeper.errors import Unsupported
from sweeper.records import files
from sweeper.records.config.setup import TrainerKind
from sweeper.records.examples import Steps, fingerprint
from sweeper.records.folder import Folder
from sweeper.records.manifest import Job
from sweeper.records.results import Fingerprints, Result
from sweeper.records.sketches import Sketches
from sweeper.setups.language import CausalLM
from sweeper.worker import check, machine, memory, updates
from sweeper.worker.building import build
from sweeper.worker.economy import Economy
from sweeper.worker.flops import step_flops
from sweeper.worker.leaks import leak
from sweeper.worker.routing import Routing
from sweeper.worker.sketch import checksum
from sweeper.worker.timing import Stopwatch
from sweeper.worker.training import Training
from sweeper.workloads.own import digested


def measure(job: Job, folder: Folder) -> Result:
    cell, place, workload = job.cell, folder.cell(job.cell.id), job.prepared.workload
    announce: Callable[[str], object] = place.phase.write_text
    result = Result("ok", machine=machine.of_job(job))
    steps = folder.read_steps(job.prepared.id)

    announce("loading")
    training, weights = build(job)
    recipe, start = training.recipe, updates.snapshot(training)
    routing = _routing(job, folder, training)
    economy = Economy(training, workload.step_tokens or 0)

    def checked(name: str, examples: list[Any], fill_tokens: int = 0) -> tuple[Sketches, str]:
        if isinstance(recipe.task, CausalLM):
            # A patch meets masks in other trainers, though none here, so the step that is sure to pad shows it one.
            recipe.task.with_mask = name == "later" and bool(recipe.setup.kernels.patch)
        torch.manual_seed(workload.seed)
        work = partial(check.checked_step, training, examples, routing, name, fill_tokens)
        # One process that retried would fall out of step with the others.
        sketches = work() if cell.timing or recipe.setup.parallel.processes > 1 else economy.attempt(work)
        return sketches, checksum(training.gradients(), recipe.device)

    announce("checking")
    first, first_sum = checked("first", steps.check)
    result.proofs = _proofs(training)
    result.update = updates.checked_update(training, start)
    updated_sum = checksum(training.weights, recipe.device)
    if recipe.setup.packed:
        _prove_apart(job, training, steps, result)
    result.startup_s = time.time() - psutil.Process().create_time()

    if cell.timing:
        _time(job, training, steps, result, announce)

    announce("checking again")
    updates.perturb(training, start, workload.seed)
    later, later_sum = checked("later", steps.later, fill_tokens=workload.step_tokens or 0)
    if cell.id == job.reference:
        torch.manual_seed(workload.seed)
        result.noise = economy.attempt(partial(check.rounding_noise, training, steps.later, later))

    if training.leads:
        files.write_bytes(place.sketches, first.to_bytes())
        files.write_bytes(place.later_sketches, later.to_bytes())
    if routing and routing.recording:
        files.write_bytes(place.routing, safetensors.numpy.save(routing.choices))
    seen = steps.check + steps.later
    examples = fingerprint(digested(recipe.task, seen) if workload.own_task else seen)
    result.fingerprints = Fingerprints(weights, examples, files.digest(first_sum, updated_sum, later_sum))
    result.stand_ins, result.uncovered = recipe.stand_ins.errors, list(economy.uncovered.values())
    result.proofs += economy.taken
    result.warnings += recipe.compiler.warnings() if recipe.compiler else []
    return result


def _time(job: Job, training: Training, steps: Steps, result: Result, announce: Callable[[str], object]) -> None:
    assert job.cell.timing
    assert job.prepared.workload.step_tokens
    recipe, stopwatch = training.recipe, Stopwatch(training)
    announce("probing memory")
    memory.reset_peak(recipe.device)  # the optimizer's state exists by now
    memory.run_worst_batches(training, steps.lengths, job.prepared.workload.step_tokens)
    result.speed = speed = stopwatch.measure(steps.timed, job.cell.timing, announce, job.cell.give_up_s)
    result.memory = max(training.gather(memory.peak(recipe.device)), key=lambda peak: peak.allocated_gb)
    if isinstance(recipe.task, CausalLM):
        timed = [example for step in steps.timed[: len(speed.step_tokens)] for example in step]
        speed.flops_per_token = step_flops(recipe.model, timed) / sum(speed.step_tokens)
    if fault := stopwatch.fault():
        result.faults["training"] = fault
    if stopwatch.late_graphs:
        result.warnings.append(
            f"{stopwatch.late_graphs} graphs were compiled in the timed passes; TORCH_LOGS=recompiles says why."
        )


def _proofs(training: Training) -> list[str]:
    """Call after a backward pass."""
    recipe = training.recipe
    proofs = list(recipe.proofs)
    # Without a gradient there was no such pass to watch, and the check has the better complaint.
    if training.weights and training.gradients() and recipe.setup.trainer.kind is TrainerKind.loop:
        proofs.append(recipe.checkpointer.prove())
    if recipe.compiler:
        proofs.append(recipe.compiler.prove())
    if isinstance(recipe.task, CausalLM):
        proofs += recipe.task.attention.prove_cudnn()
    if fused := sum(bool(optimizer.defaults.get("fused")) for optimizer in training.optimizers):
        proofs.append(f"fusion: {fused} of {len(training.optimizers)} optimizers step in one kernel")
    return proofs


def _prove_apart(job: Job, training: Training, steps: Steps, result: Result) -> None:
    if not (found := leak(training.recipe, steps.check, job.prepared.model.experts)):
        result.proofs.append("batching: changing one packed example left its neighbours' losses unchanged")
    elif training.recipe.setup.kernels.patch:
        result.faults["packing"] = found
    else:
        raise Unsupported(found)


def _routing(job: Job, folder: Folder, training: Training) -> Routing | None:
    if not job.prepared.model.experts:
        return None
    recorded = None if job.cell.id == job.reference else safetensors.numpy.load_file(folder.cell(job.reference).routing)
    return Routing(training.recipe.model, training.recipe.setup.precision, recorded)

"""One cell, from top to bottom: build, check, probe memory, time."""

import time
from collections.abc import Callable
from functools import partial

import psutil
import torch

from sweeper.errors import Unsupported
from sweeper.measure import check, machine, memory, timing
from sweeper.measure.sketch import checksum
from sweeper.measure.training import Training
from sweeper.records import files
from sweeper.records.config import AdapterKind, Dtype
from sweeper.records.examples import fingerprint
from sweeper.records.folder import Folder
from sweeper.records.manifest import Job
from sweeper.records.results import Fingerprints, Result
from sweeper.setups.recipe import Recipe
from sweeper.workloads.adapter import add_adapter, seed_trainable
from sweeper.workloads.model import load_model


def measure(job: Job, folder: Folder) -> Result:
    cell, place = job.cell, folder.cell(job.cell.id)
    announce: Callable[[str], object] = place.phase.write_text
    result = Result("ok", machine=machine.describe(job.prepared.machine.kind, job.cwd))
    steps = folder.read_steps(job.prepared.id)

    announce("loading")
    training, weights = build(job)
    recipe = training.recipe

    announce("checking")
    if cell.timing:
        sketches = check.checked_step(training, steps.check)
    else:
        sketches, result.uncovered = check.checked_step_in_less_memory(training, steps.check)
    files.write_bytes(place.sketches, sketches.to_bytes())
    result.fingerprints = Fingerprints(weights, fingerprint(steps.check), checksum(training.gradients()))
    # Without any gradient there was no backward pass to watch, and the check has the better complaint.
    result.proofs = recipe.proofs + ([recipe.checkpointer.prove()] if training.gradients() else [])
    result.startup_s = time.time() - psutil.Process().create_time()
    if not cell.timing:
        return result

    announce("probing memory")
    training.update()  # the optimizer's state exists from here on
    memory.reset_peak(recipe.device)
    assert job.prepared.workload.step_tokens
    memory.run_worst_batches(training, steps.lengths, job.prepared.workload.step_tokens)
    result.speed = timing.time_steps(training, steps.timed, cell.timing, announce)
    result.memory = memory.peak(recipe.device)
    return result


def build(job: Job) -> tuple[Training, str]:
    """The cell's training, ready for its first step, and the fingerprint of the weights that it started from."""
    workload, setup = job.prepared.workload, job.cell.choice.setup
    device = torch.device(job.prepared.machine.kind)
    wants_bf16 = setup.precision.dtype is Dtype.bf16 and device.type == "cuda"
    # The yardstick is not timed, so emulation serves it.
    if wants_bf16 and job.cell.timing and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise Unsupported("this GPU has no bf16 arithmetic; try baseline.precision=fp16")

    model = load_model(workload, job.prepared.model.folder, device)
    weights = checksum(dict(model.named_parameters()))
    model.requires_grad_(workload.adapter.kind is AdapterKind.full)
    torch.manual_seed(workload.seed)
    recipe = Recipe(model, setup, partial(add_adapter, adapter=workload.adapter))
    seed_trainable(model, workload.seed)
    return Training(recipe, workload.optimizer), weights

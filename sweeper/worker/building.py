"""From a job to a model that is ready for its first step."""

from typing import Any

import torch

from sweeper.errors import Unsupported
from sweeper.records.config.setup import Dtype, Strategy, TrainerKind
from sweeper.records.manifest import Job
from sweeper.setups import determinism
from sweeper.setups.language import CausalLM
from sweeper.setups.recipe import Recipe
from sweeper.setups.user_code import resolve
from sweeper.worker import economy, memory
from sweeper.worker.estimating import Estimating
from sweeper.worker.parallel import ParallelTraining
from sweeper.worker.sketch import checksum
from sweeper.worker.training import Training
from sweeper.workloads.adapter import seed_trainable
from sweeper.workloads.own import make_task
from sweeper.workloads.task import Task


def build(job: Job) -> tuple[Training, str]:
    """The cell's training, and the fingerprint of the weights that it started from."""
    workload, setup, machine = job.prepared.workload, job.cell.choice.setup, job.prepared.machine
    device = torch.device(machine.kind)
    wants_bf16 = setup.precision.dtype is Dtype.bf16 and device.type == "cuda"
    # The yardstick is not timed, so emulation serves it.
    if wants_bf16 and job.cell.timing and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise Unsupported("this GPU has no bf16 arithmetic; try baseline.precision=fp16")
    if machine.capped and machine.memory_gb:
        memory.cap(machine.memory_gb)

    task, model = _task_and_model(job, device)
    weights = checksum(dict(model.named_parameters()), device)
    narrow = False
    if setup.precision.exact and not job.cell.timing and device.type == "cuda":
        narrow = economy.place_frozen(model, device, machine.memory_gb or torch.cuda.mem_get_info()[1] / 1e9)
    torch.manual_seed(workload.seed)
    stock = setup.trainer.kind is not TrainerKind.loop
    if stock:
        from sweeper.worker.stock import StockTraining, our_part  # Trainer takes seconds to import
    recipe = Recipe(task, model, our_part(setup) if stock else setup, device, narrow)
    recipe.proofs += determinism.apply(setup.deterministic)
    if narrow:
        recipe.proofs.append("memory: frozen weights were kept as stored, and widened on use")
    seed_trainable(model, workload.seed, workload.opened_std)

    if stock:
        return StockTraining(recipe, workload.optimizer, setup), weights
    if setup.parallel.strategy is not Strategy.none:
        may_skip_weights = bool(workload.own_task) or job.prepared.model.experts
        return ParallelTraining(recipe, workload.optimizer, may_skip_weights), weights
    return (Training if task.has_autograd else Estimating)(recipe, workload.optimizer), weights


def _task_and_model(job: Job, device: torch.device) -> tuple[Task, Any]:
    workload = job.prepared.workload
    if workload.own_task:
        task = make_task(resolve(workload.own_task), workload, job.cell.choice.setup.knobs)
    else:
        task = CausalLM(workload, job.prepared.model.folder)
    task.device = device
    torch.manual_seed(workload.seed)
    return task, task.build().train()

"""From a job to a model that is ready for its first step."""

from contextlib import ExitStack

import torch

from sweeper.kernels import noise
from sweeper.options.patch import process_restored
from sweeper.records import Job
from sweeper.user_code import resolve
from sweeper.worker import memory, oom_fallbacks
from sweeper.worker.origins import NEW_ROWS, Inventory, Origins
from sweeper.worker.process import quick_imports
from sweeper.worker.sketch import checksum
from sweeper.worker.training import DistributedTraining, Training, TrainingWithoutAutograd, trainable
from sweeper.workloads.applied import AppliedSetup
from sweeper.workloads.task import Task, make_task

LORA_A_STD = 0.02


def build(job: Job, cleanup: ExitStack | None = None) -> tuple[Training, str]:
    """The cell's training, and the fingerprint of the weights that it started from.

    Closing `cleanup` reverts what the user's code has changed in the process.
    """
    workload, setup, machine = job.prepared.workload, job.cell.choice.setup, job.prepared.machine
    if machine.capped and machine.memory_gb:
        memory.cap(machine.memory_gb)
    task = _task(job)
    task.device = device = torch.device(machine.kind)
    torch.manual_seed(workload.seed)
    model = task.build().train()
    weights = checksum(dict(model.named_parameters()), device)

    upcast = False
    if setup.precision.exact and not job.cell.timing and device.type == "cuda":
        upcast = oom_fallbacks.place_frozen(model, device, machine.memory_gb or torch.cuda.mem_get_info()[1] / 1e9)
    inventory = Inventory(model) if setup.user_code else None
    if cleanup and setup.runs_user_code:
        cleanup.enter_context(process_restored(model))
    torch.manual_seed(workload.seed)
    facts = {"causal_lm": not workload.own_task, "timed": bool(job.cell.timing), "upcast_frozen": upcast}
    applied = AppliedSetup(task, model, setup, device, setup.trainer.options_left(setup), **facts)
    origins = inventory.trace() if inventory else Origins.unchanged(trainable(model))
    seed_trainable(model, workload.seed, workload.opened_std, origins)
    kind = DistributedTraining if applied.ddp else Training if task.has_autograd else TrainingWithoutAutograd
    return kind(applied, workload.optimizer, origins), weights


@torch.no_grad()
def seed_trainable(model: torch.nn.Module, seed: int, opened_std: float, origins: Origins | None = None) -> None:
    """Give new tensors the same values in every cell. None stays zero, which would hide the gradients behind it."""
    present = trainable(model)
    origins = origins or Origins.unchanged(present)
    for name, weight in origins.read(present).items():
        drawn_by_peft = ".lora_A." in name or ".lora_embedding_B." in name
        if drawn_by_peft or not (weight.any() or name.endswith(NEW_ROWS)):
            std = LORA_A_STD if drawn_by_peft else opened_std
            origins.write(present, name, noise.normal(f"{seed}/{name}", weight.shape, std, weight.device))


def _task(job: Job) -> Task:
    workload = job.prepared.workload
    if workload.own_task:
        return make_task(resolve(workload.own_task), workload, job.cell.choice.setup.knobs)
    with quick_imports():
        from sweeper.workloads.causal_lm import CausalLM  # transformers and PEFT take seconds to import

    return CausalLM(workload, job.prepared.model.folder)

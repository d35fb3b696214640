"""From a job to a model that is ready for its first step."""

from contextlib import ExitStack

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from sweeper.kernels.shards import Shard
from sweeper.models import quantized
from sweeper.models.split_weights import Splitting
from sweeper.options.patch import process_restored
from sweeper.records import Job
from sweeper.user_code import resolve
from sweeper.worker import memory, oom_fallbacks
from sweeper.worker.origins import NEW_ROWS, Inventory, Origins
from sweeper.worker.parallel import ReplicatedTraining, ShardedTraining
from sweeper.worker.process import quick_imports
from sweeper.worker.sketch import checksum
from sweeper.worker.training import Training, TrainingWithoutAutograd, trainable
from sweeper.workloads.applied import AppliedSetup
from sweeper.workloads.task import Task, make_task

LORA_A_STD = 0.02
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def build(job: Job, cleanup: ExitStack | None = None) -> tuple[Training, str]:
    """The cell's training, and the fingerprint of the weights that it started from.

    Closing `cleanup` reverts what the cell has changed in the process.
    """
    workload, setup, machine = job.prepared.workload, job.cell.choice.setup, job.prepared.machine
    if machine.capped and machine.memory_gb:
        memory.cap(machine.memory_gb)
    task = _task(job)
    task.device = device = torch.device(machine.kind)
    if cleanup and device.type == "cuda" and "yardstick" in job.cell.roles:  # cuDNN would plan for each new length
        cleanup.enter_context(sdpa_kernel(WITHOUT_CUDNN))
    options, parallel = dict(setup.trainer.options_left(setup)), setup.parallel
    if not job.cell.timing:
        options["offload"] = oom_fallbacks.optimizer_offloaded_if_needed(job)
    if parallel.shards:
        del options["parallel"]
        if not job.cell.timing:
            parallel = oom_fallbacks.offloaded_if_needed(parallel, job)
        task.splitting = Splitting(device, torch.device("cpu") if parallel.offload else device)
    torch.manual_seed(workload.seed)
    model = task.build().train()
    weights = checksum(dict(model.named_parameters()), device)
    if job.cell.id == job.reference:
        quantized.use_plain_matmuls(model)

    upcast = False
    if setup.precision.exact and not job.cell.timing and device.type == "cuda" and not parallel.shards:
        upcast = oom_fallbacks.place_frozen(model, device, oom_fallbacks.device_gb(machine))
    inventory = Inventory(model) if setup.user_code else None
    if cleanup and setup.runs_user_code:
        cleanup.enter_context(process_restored(model))
    torch.manual_seed(workload.seed)
    facts = {"causal_lm": not workload.own_task, "timed": bool(job.cell.timing), "upcast_frozen": upcast}
    applied = AppliedSetup(task, model, setup, device, options, **facts)
    origins = inventory.trace() if inventory else Origins.unchanged(trainable(model))
    if parallel.shards:  # only now, since FSDP replaces the weights that were traced
        origins.require_whole_tensors()
        applied.install({"parallel": parallel})
    seed_trainable(model, workload.seed, workload.opened_std, origins, saved=bool(workload.adapter.path))
    return _kind_of_training(applied)(applied, workload.optimizer, origins), weights


def _kind_of_training(applied: AppliedSetup) -> type[Training]:
    if applied.fsdp or applied.ddp:
        return ShardedTraining if applied.fsdp else ReplicatedTraining
    return Training if applied.has_autograd else TrainingWithoutAutograd


@torch.no_grad()
def seed_trainable(
    model: torch.nn.Module, seed: int, opened_std: float, origins: Origins | None = None, saved: bool = False
) -> None:
    """Give new tensors the same values in every cell. None stays zero, which would hide the gradients behind it.

    A `saved` adapter's tensors were loaded, not drawn.
    """
    present = trainable(model)
    origins = origins or Origins.unchanged(present)
    for name, weight in origins.read(present).items():
        drawn_by_peft = not saved and (".lora_A." in name or ".lora_embedding_B." in name)
        shard = Shard.of(weight)
        if drawn_by_peft or not (shard.anywhere() or name.endswith(NEW_ROWS)):
            std = LORA_A_STD if drawn_by_peft else opened_std
            origins.write(present, name, shard.normal(f"{seed}/{name}", std))


def _task(job: Job) -> Task:
    workload = job.prepared.workload
    if workload.own_task:
        return make_task(resolve(workload.own_task), workload, job.cell.choice.setup.knobs)
    with quick_imports():
        from sweeper.workloads.causal_lm import CausalLM  # transformers and PEFT take seconds to import

    return CausalLM(workload, job.prepared.model.folder)

"""From a job to a model that is ready for its first step."""

from contextlib import AbstractContextManager, ExitStack, nullcontext

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from sweeper.cell import memory, oom_fallbacks
from sweeper.cell.loop import trainable
from sweeper.cell.origins import Inventory, Origins
from sweeper.cell.seeding import seed_trainable
from sweeper.cell.sketch import checksum
from sweeper.loops.task.distributed import ReplicatedLoop, ShardedLoop, init_process_group
from sweeper.loops.task.loop import LoopWithoutAutograd, TaskLoop
from sweeper.models import quantized
from sweeper.options.parallel.split_weights import Splitting
from sweeper.options.patch import process_restored
from sweeper.records import Job
from sweeper.runtime.process import Rank, quick_imports
from sweeper.user_code import resolve
from sweeper.workloads.applied import AppliedSetup
from sweeper.workloads.task import Task, make_task

WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def build(job: Job, cleanup: ExitStack | None = None) -> TaskLoop:
    """The cell's loop.

    Closing `cleanup` reverts what the cell has changed in the process.
    """
    workload = job.prepared.workload
    setup = job.cell.choice.setup
    machine = job.prepared.machine
    if machine.capped and machine.memory_gb:
        memory.cap(machine.memory_gb)
    task = _task(job)
    task.device = device = torch.device(machine.kind)
    if cleanup and device.type == "cuda" and "yardstick" in job.cell.roles:  # cuDNN would plan for each new length
        cleanup.enter_context(sdpa_kernel(WITHOUT_CUDNN))
    options = dict(setup.trainer.options_left(setup))
    parallel = setup.parallel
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
    if cleanup:
        cleanup.callback(applied.leave_process)
    origins = inventory.trace() if inventory else Origins.unchanged(trainable(model))
    if parallel.shards:  # only now, since FSDP replaces the weights that were traced
        origins.require_whole_tensors()
        applied.install({"parallel": parallel})
    with _compiling_kernels(applied):
        seed_trainable(model, workload.seed, workload.opened_std, origins, saved=bool(workload.adapter.path))
    loop = _kind_of_loop(applied)(applied, workload, origins)
    loop.initial_weights = weights
    return loop


def build_rank(job: Job, rank: Rank | None, cleanup: ExitStack | None = None) -> TaskLoop:
    """The loop of one of the cell's processes."""
    if rank and job.cell.choice.setup.parallel.active:
        init_process_group(rank, job.prepared.machine.kind)
    return build(job, cleanup)


def _compiling_kernels(applied: AppliedSetup) -> AbstractContextManager[None]:
    setup = applied.setup
    if not setup.fusion.triton or setup.parallel.active:
        return nullcontext()
    from sweeper.models import rehearsal

    return rehearsal.compiling(applied.model, applied.layers[0], setup.precision.torch_dtype, applied.device)


def _kind_of_loop(applied: AppliedSetup) -> type[TaskLoop]:
    if applied.fsdp or applied.ddp:
        return ShardedLoop if applied.fsdp else ReplicatedLoop
    return TaskLoop if applied.has_autograd else LoopWithoutAutograd


def _task(job: Job) -> Task:
    workload = job.prepared.workload
    if workload.own_task:
        return make_task(resolve(workload.own_task), workload, job.cell.choice.setup.knobs)
    with quick_imports():
        from sweeper.workloads.causal_lm import CausalLM  # transformers and PEFT take seconds to import

    return CausalLM(workload, job.prepared.model.folder)

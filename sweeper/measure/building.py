"""From a job to a model that is ready for its first step."""

from functools import partial

import torch

from sweeper.errors import Unsupported
from sweeper.measure import economy, memory
from sweeper.measure.sketch import checksum
from sweeper.measure.training import Training
from sweeper.records.config import AdapterKind, Dtype
from sweeper.records.manifest import Job
from sweeper.setups.language import CausalLM
from sweeper.setups.recipe import Recipe
from sweeper.workloads.adapter import add_adapter, seed_trainable
from sweeper.workloads.model import load_model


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

    model = load_model(workload, job.prepared.model.folder, device)
    weights = checksum(dict(model.named_parameters()), device)
    model.requires_grad_(workload.adapter.kind is AdapterKind.full)
    narrow = False
    if setup.precision.exact and not job.cell.timing and device.type == "cuda":
        narrow = economy.place_frozen(model, device, machine.memory_gb or torch.cuda.mem_get_info()[1] / 1e9)
    torch.manual_seed(workload.seed)
    recipe = Recipe(CausalLM(partial(add_adapter, adapter=workload.adapter)), model, setup, device, narrow)
    if narrow:
        recipe.proofs.append("memory: frozen weights were kept as stored, and widened on use")
    seed_trainable(model, workload.seed)
    return Training(recipe, workload.optimizer), weights

"""Filling in what a setup left to the model and the device."""

from copy import deepcopy

from sweeper.config.settings import DeviceKind
from sweeper.config.workload import AdapterKind
from sweeper.records.config.setup import Backend, CheckpointMode, Dtype, Layout, Setup, TrainerKind
from sweeper.records.manifest import Choice, Prepared

CPU_BUDGET = 512
GPU_BUDGETS = (16_384, 8_192, 4_096, 2_048)
LOSS_GB = 5  # a chunk of logits and their gradient, at the largest vocabularies


def resolve(choice: Choice, prepared: Prepared) -> Choice:
    choice = deepcopy(choice)
    setup, model, shrink = choice.setup, prepared.model, prepared.workload.shrink
    on_gpu = prepared.machine.kind is DeviceKind.cuda

    def name(group: str, option: str) -> None:
        if choice.options[group] == "auto":
            choice.options[group] = option

    setup.precision.dtype = setup.precision.dtype or (Dtype.bf16 if on_gpu else Dtype.fp32)
    name("precision", setup.precision.dtype.value)
    setup.attention.backend = setup.attention.backend or _default_backend(setup, prepared)
    name("attention", setup.attention.backend.value)
    tokens = setup.budget.tokens or default_budget(prepared)
    name("budget", str(tokens) if tokens % 1024 else f"{tokens // 1024}k")
    setup.budget.tokens = max(1, tokens // shrink)
    if setup.checkpointing.threshold:
        setup.checkpointing.threshold = max(1, setup.checkpointing.threshold // shrink)
    if setup.trainer.kind is not TrainerKind.loop and setup.batching.layout is Layout.padded:  # it has no budget
        setup.batching.layout, choice.options["batching"] = Layout.fixed, "fixed"
    if not model.autograd and setup.checkpointing.mode is CheckpointMode.full:  # there is no backward pass
        setup.checkpointing.mode, choice.options["checkpointing"] = CheckpointMode.none, "none"
    if setup.kernels.fla is None:
        setup.kernels.fla = on_gpu and model.linear_attention and "fla-core" in prepared.machine.versions
        if setup.kernels.fla:
            choice.tweaks.append("kernels.fla=true")
    return choice


def _default_backend(setup: Setup, prepared: Prepared) -> Backend:
    if not prepared.model.takes_sdpa:
        return Backend.eager
    # On a GPU, sdpa would plan a kernel for every new length of example.
    in_16_bits = prepared.machine.kind is DeviceKind.cuda and setup.precision.dtype is not Dtype.fp32
    return Backend.flash if setup.packed and in_16_bits else Backend.sdpa


def default_budget(prepared: Prepared) -> int:
    """The largest that the baseline should fit in, by a rough count."""
    model, machine = prepared.model, prepared.machine
    if machine.kind is DeviceKind.cpu:
        return CPU_BUDGET
    if machine.memory_gb is None:
        return GPU_BUDGETS[0]
    # bf16 weights; or fp32 weights, gradients and two moments, and the copy that autocast makes.
    weight_bytes = 18 if prepared.workload.adapter.kind is AdapterKind.full else 2
    # Each layer's input is kept, and one layer's activations are about a hundred times as large.
    token_bytes = 2 * model.hidden * (model.layers + 100)
    room = (0.9 * machine.memory_gb - LOSS_GB) * 1e9 - weight_bytes * model.parameters
    return next((budget for budget in GPU_BUDGETS if budget * token_bytes <= room), GPU_BUDGETS[-1])

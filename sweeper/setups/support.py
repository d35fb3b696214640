"""What can be refused before torch is imported, which saves a cell's whole start-up."""

from collections.abc import Callable
from importlib.util import find_spec

from sweeper.config.settings import DeviceKind
from sweeper.errors import Unsupported
from sweeper.records.config.setup import Backend, CheckpointMode, Dtype, LigerKernel, Setup, Strategy, TrainerKind
from sweeper.records.manifest import Prepared

ATTENTION_PACKAGES: dict[Backend | None, str] = {Backend.flash2: "flash_attn", Backend.flash3: "flash_attn_interface"}
ONLY_16_BITS = (Backend.flash, Backend.cudnn, *ATTENTION_PACKAGES)


def require_support(
    setup: Setup, prepared: Prepared, is_twin: bool, installed: Callable[[str], object] = find_spec
) -> None:
    """A twin computes with a stand-in where a kernel has no fp32 form; any other cell would be passing that off."""

    def require_gpu(what: str, package: str | None = None) -> None:
        if prepared.machine.kind is not DeviceKind.cuda:
            raise Unsupported(f"{what} needs a GPU")
        if package and not installed(package):
            raise Unsupported(f"{what} needs the package {package}, which is not installed")

    precision, kernels, backend, model = setup.precision, setup.kernels, setup.attention.backend, prepared.model
    if prepared.workload.own_task:
        _require_generic(setup, model.autograd)
    elif setup.knobs:
        raise Unsupported("knobs are keywords of a task of your own, and task._target_ names none")
    if setup.trainer.kind is not TrainerKind.loop:
        if beyond := beyond_arguments(setup) + ["packing"] * setup.packed:
            raise Unsupported(f"a stock trainer's cell has no {', '.join(beyond)}")
        if setup.trainer.kind is TrainerKind.sft and not installed("trl"):
            raise Unsupported("SFTTrainer needs the package trl: install sweeper[trl]")
    if kernels.liger:
        require_gpu("Liger", "liger_kernel")
    if kernels.fla:
        if not model.linear_attention:
            raise Unsupported("fla has nothing to act on: the model has no linear-attention layers")
        require_gpu("fla", "fla")
    if precision.tf32:
        require_gpu("TF32")
    if precision.fp8:
        require_gpu("fp8", "torchao")
    if backend in (Backend.sdpa, Backend.flash, Backend.cudnn) and not model.takes_sdpa:
        raise Unsupported(f"{backend} cannot compute this model's attention")
    if backend in (*ONLY_16_BITS, Backend.flex):
        require_gpu(f"{backend} attention", ATTENTION_PACKAGES.get(backend))
    if backend in ONLY_16_BITS and precision.dtype is Dtype.fp32 and not is_twin:
        raise Unsupported(f"{backend} attention has no fp32 form")
    if setup.fuses_loss and precision.dtype is Dtype.fp16:
        raise Unsupported("the fused loss takes its gradient before fp16's loss scale is applied")
    if setup.checkpointing.mode is CheckpointMode.selective:
        if setup.compiled:
            raise Unsupported("selective checkpointing cannot see the operations of a compiled layer")
        if LigerKernel.rope in kernels.liger or backend is Backend.cudnn:
            raise Unsupported("Liger's RoPE and cuDNN attention overwrite what selective checkpointing would keep")


def beyond_arguments(setup: Setup) -> list[str]:
    """What a setup asks for that TrainingArguments cannot say as it is meant."""
    asked = {
        "partial checkpointing": setup.checkpointing.mode not in (CheckpointMode.full, CheckpointMode.none),
        "attention of torch's by name": setup.attention.backend in ONLY_16_BITS,
        "compiled layers": setup.compiled,
        "fused loss or LoRA": setup.fusion.of_loss_or_lora,
        "fp8": setup.precision.fp8,
        "several processes": setup.parallel.strategy is not Strategy.none,
    }
    return [what for what, wanted in asked.items() if wanted]


def _require_generic(setup: Setup, autograd: bool) -> None:
    for_language_models = {
        "Liger": setup.kernels.liger,
        "fp8": setup.precision.fp8,
        "packing": setup.packed,
        "a trainer": setup.trainer.kind is not TrainerKind.loop,
        "the choice of attention": setup.attention.backend is not Backend.sdpa,
        "fusing the loss or LoRA": setup.fusion.of_loss_or_lora,
    }
    for_autograd = {
        "checkpointing": setup.checkpointing.mode is not CheckpointMode.none,
        "the fused optimizer": setup.fusion.optimizer,
        "a parallel strategy": setup.parallel.strategy is not Strategy.none,
    }
    if what := next((what for what, asked in for_language_models.items() if asked), None):
        raise Unsupported(f"{what} is for the built-in language model; a task of your own can offer it as a knob")
    if not autograd and (what := next((what for what, asked in for_autograd.items() if asked), None)):
        raise Unsupported(f"{what} needs a backward pass, and this task has none")

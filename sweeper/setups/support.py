"""What can be refused before torch is imported, which saves a cell's whole start-up."""

from collections.abc import Callable
from importlib.util import find_spec

from sweeper.errors import Unsupported
from sweeper.records.config import Backend, CheckpointMode, DeviceKind, Dtype, LigerKernel, Setup
from sweeper.records.manifest import ModelFacts

ATTENTION_PACKAGES: dict[Backend | None, str] = {Backend.flash2: "flash_attn", Backend.flash3: "flash_attn_interface"}
ONLY_16_BITS = (Backend.flash, Backend.cudnn, *ATTENTION_PACKAGES)


def require_support(
    setup: Setup, model: ModelFacts, device: DeviceKind, is_twin: bool, installed: Callable[[str], object] = find_spec
) -> None:
    """A twin computes with a stand-in where a kernel has no fp32 form; any other cell would be passing that off."""

    def require_gpu(what: str, package: str | None = None) -> None:
        if device is not DeviceKind.cuda:
            raise Unsupported(f"{what} needs a GPU")
        if package and not installed(package):
            raise Unsupported(f"{what} needs the package {package}, which is not installed")

    precision, kernels, backend = setup.precision, setup.kernels, setup.attention.backend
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

"""What can be refused before torch is imported, which saves a cell's whole start-up."""

from importlib.util import find_spec

from sweeper.errors import Unsupported
from sweeper.records.config import Backend, DeviceKind, Setup
from sweeper.records.manifest import ModelFacts


def require_support(setup: Setup, model: ModelFacts, device: DeviceKind) -> None:
    if setup.kernels.liger:
        _require_gpu("Liger", device, package="liger_kernel")
    if setup.kernels.fla:
        if not model.linear_attention:
            raise Unsupported("fla has nothing to act on: the model has no linear-attention layers")
        _require_gpu("fla", device, package="fla")
    if setup.precision.tf32:
        _require_gpu("TF32", device)
    if setup.attention.backend is Backend.sdpa and not model.takes_sdpa:
        raise Unsupported("sdpa cannot compute this model's attention")


def _require_gpu(what: str, device: DeviceKind, package: str | None = None) -> None:
    if device is not DeviceKind.cuda:
        raise Unsupported(f"{what} needs a GPU")
    if package and not find_spec(package):
        raise Unsupported(f"{what} needs the package {package}, which is not installed")

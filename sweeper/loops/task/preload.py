"""What every cell of the built-in workload imports, and so the local fork server imports for its workers."""

import os
import time
from importlib import import_module

from sweeper.options.kernels import Kernels
from sweeper.runtime import process

# Nine tenths of a cell's imports. The rest, transformers' models and PEFT, import torchao and bitsandbytes wherever
# those are installed, and both start CUDA.
MODULES = (
    *(
        "torch._dynamo",
        "torch.distributed.fsdp",
        "accelerate",
        "sweeper.cell.measure",
        "sweeper.loops.task.build",
        "transformers.generation.utils",
    ),
    *("transformers.loss.loss_utils", "transformers.models.auto.modeling_auto"),
)


def load() -> None:
    """Get the fork server ready. Exits if a fork of this process could not use CUDA."""
    began = time.monotonic()
    process.share_caches()
    Kernels(fla=False).before_import()
    # torch's usual way to look for a GPU starts CUDA's driver, which does not survive a fork.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    import_common()
    process.preloading_s = time.monotonic() - began
    os.register_at_fork(after_in_child=import_module("numpy.random").seed)  # as in a fresh process
    if import_module("torch").cuda.is_available() and not _fork_can_start_cuda():
        raise SystemExit("An import has started CUDA.")


def import_common() -> None:
    with process.quick_imports():
        for name in MODULES:
            import_module(name)


def _fork_can_start_cuda() -> bool:
    child = os.fork()
    if child:
        return not os.waitpid(child, 0)[1]
    try:
        import_module("torch").cuda.init()
        os._exit(0)
    finally:
        os._exit(1)

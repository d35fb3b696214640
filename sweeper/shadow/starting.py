"""Compiling a setup's kernels while its first check begins."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from sweeper.options.setup import Setup
from sweeper.shadow import install


def compiling_kernels(model: Any, setup: Setup) -> AbstractContextManager[None]:
    """The block of the first comparison. `setup` has only the groups that can run."""
    device = install.device_of(model)
    inner = install.unwrapped(model)
    layers = install.LoadedModel().layers(inner)
    if not (setup.fusion.triton and device.type == "cuda" and layers and install.reads_tokens(inner)):
        return nullcontext()
    from sweeper.models import rehearsal

    return rehearsal.compiling(inner, layers[0], setup.precision.torch_dtype, device)

"""Making a shadow's checks and its building quick."""

import gc
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from sweeper.options.setup import Setup
from sweeper.shadow import install


@contextmanager
def collecting_only_new_objects() -> Iterator[None]:
    """Copying a model sets off full garbage collections, each of which would walk a million objects of the imports."""
    if gc.get_freeze_count():
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def compiling_kernels(model: Any, setup: Setup) -> AbstractContextManager[None]:
    """The block of the first comparison. `setup` has only the groups that can run."""
    device = install.device_of(model)
    inner = install.unwrapped(model)
    layers = install.LoadedModel().layers(inner)
    if not (setup.fusion.triton and device.type == "cuda" and layers and install.reads_tokens(inner)):
        return nullcontext()
    from sweeper.models import rehearsal

    return rehearsal.compiling(inner, layers[0], setup.precision.torch_dtype, device)

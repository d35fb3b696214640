"""Making a shadow's checks quick."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from sweeper.options.setup import Setup
from sweeper.shadow import install


@contextmanager
def quickly(model: Any, setup: Setup, is_first: bool) -> Iterator[None]:
    """The block of a comparison. `setup` has only the groups that can run."""
    with ExitStack() as stack:
        if not gc.get_freeze_count():  # or each collection would walk a million objects of the imports
            gc.freeze()
            stack.callback(gc.unfreeze)
        device = install.device_of(model)
        inner = install.unwrapped(model)
        layers = install.LoadedModel().layers(inner)
        if is_first and setup.fusion.triton and device.type == "cuda" and layers and install.reads_tokens(inner):
            from sweeper.models import rehearsal

            stack.enter_context(rehearsal.compiling(inner, layers[0], setup.precision.torch_dtype, device))
        yield

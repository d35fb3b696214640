"""Keeping the garbage collector from walking the million lasting objects that torch and transformers create."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

MOST_IMMORTALS = 2000  # Python 3.12 counts its few hundred as frozen; a call of `gc.freeze` takes over 6,000 objects


@contextmanager
def paused() -> Iterator[None]:
    """A block without collections. Its objects then join the oldest generation, without a walk."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if not _has_frozen():
            gc.freeze()
            gc.unfreeze()
        gc.enable()


@contextmanager
def only_new_objects() -> Iterator[None]:
    """A block whose collections leave out all older objects. Copying a model sets off several full ones."""
    if _has_frozen():
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _has_frozen() -> bool:
    """Whether the program has frozen objects itself, which must stay so."""
    return gc.get_freeze_count() > MOST_IMMORTALS

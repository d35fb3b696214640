"""Running a forward pass once more without its effects, such as on a batch norm's running mean."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor


@contextmanager
def values_kept(buffers: Iterable[Tensor]) -> Iterator[None]:
    """Put their values back after this block. That is done through `data`, since autograd may have saved them."""
    before = [(buffer, buffer.clone()) for buffer in buffers]
    try:
        yield
    finally:
        for buffer, values in before:
            buffer.data.copy_(values)

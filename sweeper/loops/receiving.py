"""Receiving a loader's next batch from its workers while the script computes, as `pin_memory=True` would.

Mapping a batch's shared memory, copying it and unmapping it can take as long as the rest of a short step.
"""

import ctypes
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import Empty
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from sweeper.loops.pinning import Pinning, is_plain

WAIT_S = 0.01  # for a batch that is not there yet; no more may come, and the process must be able to end


class Receiver:
    """Takes the place of the workers' queue. Its thread never calls CUDA, which would spoil a script's own capture."""

    def __init__(self, source: Any, pinning: Pinning) -> None:
        self._source = source
        self._pinning = pinning
        self._buffers: list[Tensor] = []  # held here, since freeing one calls CUDA
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="sweeper-receiver")
        self._next: Future[Any] | None = None

    def get(self, timeout: float) -> Any:
        message = self._take(timeout)
        if not self._pinning.is_trusted:
            return self._pinning.pageable(message)
        self._buffers = self._pinning.buffers_for(message)
        self._next = self._thread.submit(self._receive)
        return message

    def _take(self, timeout: float) -> Any:
        ahead = self._next
        self._next = None
        if ahead:
            with suppress(Empty):
                return ahead.result()
        return self._source.get(timeout=timeout)

    def _receive(self) -> Any:
        message = self._source.get(timeout=WAIT_S)
        leaves, structure = tree_flatten(message)
        places = [index for index, leaf in enumerate(leaves) if is_plain(leaf)]
        for index, buffer in zip(places, self._buffers, strict=False):
            tensor = leaves[index]
            if (tensor.shape, tensor.stride(), tensor.dtype) == (buffer.shape, buffer.stride(), buffer.dtype):
                ctypes.memmove(buffer.data_ptr(), tensor.data_ptr(), tensor.nbytes)  # torch's copy takes every core
                leaves[index] = buffer
        return tree_unflatten(leaves, structure)

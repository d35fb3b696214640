"""Giving a script its batches in pinned memory. From any other, a copy to the GPU waits for all earlier kernels."""

from collections import deque
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

TRUSTED_AFTER = 6  # batches
WATCHED = 3  # of the latest batches, since a framework may fetch ahead of its step
MOST_BYTES = 2**30  # of pinned batches that the script holds


class Pinning:
    """For one loader. A copy from pinned memory may end after its call, so the script must not write to its batches."""

    def __init__(self) -> None:
        self._has_ended = False  # the script has written to a batch, or is no longer watched
        self._batches = 0
        self._latest: deque[list[_Given]] = deque(maxlen=WATCHED)
        self._held = WeakIdKeyDictionary()  # by pinned tensor: its bytes

    def __call__(self, batch: Any) -> Any:
        """`batch` shares no memory with the data set."""
        self._has_ended |= any(given.is_written() for earlier in self._latest for given in earlier)
        if self._has_ended:
            self._latest.clear()
            return self.pageable(batch)
        self._batches += 1
        if self._may_pin(batch):
            batch = tree_map_only(Tensor, self._pinned, batch)
        self._latest.append([_Given(each, self._batches <= TRUSTED_AFTER) for each in _tensors_in(batch)])
        return batch

    @property
    def is_trusted(self) -> bool:
        return self._batches > TRUSTED_AFTER + WATCHED and not self._has_ended

    def buffers_for(self, batch: Any) -> list[Tensor]:
        """Pinned memory for the plain tensors of another batch like this one, if that may be pinned."""
        if not self._may_pin(batch):
            return []
        with torch.inference_mode(False):
            buffers = [torch.empty_like(each, pin_memory=True) for each in _tensors_in(batch)]
        for buffer in buffers:
            self._held[buffer] = buffer.nbytes
        return buffers

    def pageable(self, batch: Any) -> Any:
        """The batch, with copies of the tensors that were pinned ahead."""
        if not self._held:
            return batch
        return tree_map_only(Tensor, lambda each: each.clone() if each in self._held else each, batch)

    def end(self) -> None:
        self._has_ended = True

    def _may_pin(self, batch: Any) -> bool:
        if not self.is_trusted:
            return False
        return sum(self._held.values()) + sum(each.nbytes for each in _tensors_in(batch)) <= MOST_BYTES

    def _pinned(self, tensor: Tensor) -> Tensor:
        if tensor in self._held or not is_plain(tensor):
            return tensor
        pinned = tensor.pin_memory()
        self._held[pinned] = pinned.nbytes
        return pinned


class _Given:
    def __init__(self, tensor: Tensor, by_value: bool) -> None:
        """Only a comparison `by_value` sees a write through NumPy."""
        self.tensor = tensor
        self.version = tensor._version
        self.values = tensor.clone() if by_value else None

    def is_written(self) -> bool:
        has_other_values = self.values is not None and not torch.equal(self.tensor, self.values)
        return self.tensor._version != self.version or has_other_values


def _tensors_in(batch: Any) -> list[Tensor]:
    return list(filter(is_plain, tree_leaves(batch)))


def is_plain(value: Any) -> bool:
    """An inference tensor, as in Lightning's validation, counts no writes."""
    is_dense = type(value) is Tensor and value.layout is torch.strided and value.is_contiguous()
    if not is_dense or value.is_nested or value.is_quantized:
        return False
    return value.is_cpu and not (value.requires_grad or value.is_inference())

"""Keeping the inputs of checkpointed layers in host memory, between the forward and the backward pass.

An input leaves while its layer runs, and returns while the next layer's backward pass runs.
"""

import math
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from sweeper.kernels.host import Copier, pinned

BLOCK_BYTES = 2**24  # pinning is slow, so inputs of every size share blocks of one size, which are kept


@dataclass(eq=False)
class _Saved:
    shape: torch.Size
    dtype: torch.dtype
    blocks: list[Tensor]
    earlier: Callable[[], "_Saved | None"]  # a weak reference to the one that the backward pass will need next
    on_device: Tensor | None

    def pieces(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The parts of the tensor on the device, each with its place on the host."""
        assert self.on_device is not None
        for piece, block in zip(
            self.on_device.flatten().view(torch.uint8).split(BLOCK_BYTES), self.blocks, strict=True
        ):
            yield piece, block[: len(piece)]


class OffloadedInputs:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.copier = Copier(device)
        self.free: list[Tensor] = []  # one stream makes all copies in order, so a block can be reused at once
        self.latest: Callable[[], _Saved | None] = type(None)
        self.host_bytes = self.sent = self.fetched = 0

    def saving(self, hidden: object) -> saved_tensors_hooks:
        """The context in which to checkpoint a layer whose input this is."""
        return saved_tensors_hooks(partial(self._pack, getattr(hidden, "shape", None)), self._unpack)

    def _pack(self, shape: torch.Size | None, tensor: Tensor) -> Tensor | _Saved:
        if tensor.shape != shape or not tensor.numel():
            return tensor.detach()
        earlier = self.latest()
        if earlier:
            earlier.on_device = None
        blocks = [self._block() for _ in range(math.ceil(tensor.nbytes / BLOCK_BYTES))]
        saved = _Saved(shape, tensor.dtype, blocks, self.latest, tensor.detach().contiguous())
        weakref.finalize(saved, self.free.extend, blocks)
        self.copier.start((block, piece) for piece, block in saved.pieces())
        self.latest, self.sent = weakref.ref(saved), self.sent + 1
        return saved

    def _unpack(self, saved: Tensor | _Saved) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        tensor = self._fetch(saved)
        self.copier.finish()
        earlier = saved.earlier()
        if earlier:
            self._fetch(earlier)
        saved.on_device = None
        return tensor

    def _fetch(self, saved: _Saved) -> Tensor:
        if saved.on_device is None:
            saved.on_device = torch.empty(saved.shape, dtype=saved.dtype, device=self.device)
            self.copier.start(saved.pieces())
            self.fetched += 1
        return saved.on_device

    def _block(self) -> Tensor:
        if self.free:
            return self.free.pop()
        self.host_bytes += BLOCK_BYTES
        return pinned([BLOCK_BYTES], torch.uint8, self.device)

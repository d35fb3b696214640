"""Copying between a GPU and pinned host memory, on a stream beside the one that computes."""

from collections.abc import Iterable

import torch
from torch import Tensor


def pinned(shape: Iterable[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Host memory that `device` can copy to and from while it computes."""
    return torch.empty(tuple(shape), dtype=dtype, device="cpu", pin_memory=device.type == "cuda")


def pinned_bytes(tensor: Tensor) -> int:
    """What torch pins for it: the next power of two."""
    return 1 << (tensor.nbytes - 1).bit_length()


class Copier:
    """Runs one batch of copies at a time, and holds their tensors until the computation has waited for them.

    `record_stream` would do that too, but it delays the reuse of memory by as much as the host runs ahead of the GPU.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pairs = list[tuple[Tensor, Tensor]]()
        self.stream = torch.get_device_module(device).Stream()

    def start(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Copy each second tensor to its first, after all that has been queued for computation."""
        streams = torch.get_device_module(self.device)
        self.finish()
        self.pairs = list(pairs)
        self.stream.wait_stream(streams.current_stream())
        with streams.stream(self.stream), torch.no_grad():
            for target, source in self.pairs:
                target.copy_(source, non_blocking=True)

    def finish(self) -> None:
        """Make all further computation wait for the copies. The host does not wait."""
        if self.pairs:
            torch.get_device_module(self.device).current_stream().wait_stream(self.stream)
            self.pairs = []

    def release(self) -> None:
        """Let go of the tensors without making anything wait. The allocator reuses them once they are copied."""
        for tensor in (tensor for pair in self.pairs for tensor in pair if tensor.is_cuda):
            tensor.record_stream(self.stream)
        self.pairs = []

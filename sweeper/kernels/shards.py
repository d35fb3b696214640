"""One rank's part of a tensor that is split by rows among several, as FSDP splits its weights and gradients.

Whatever is seeded or summarised goes by an element's index in the whole tensor, and so does not depend on the split.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from sweeper.kernels import noise


@dataclass
class Shard:
    values: Tensor  # consecutive rows
    shape: torch.Size  # of the whole tensor
    device: torch.device  # on which the ranks compute and communicate; offloaded rows are elsewhere
    start: int = 0  # the index of its first element in the flattened whole
    group: Any = None  # the process group that holds the other rows; None if these are all

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        """This rank's part of a DTensor, sharing its memory. Any other tensor is its own only shard."""
        own = vars(tensor).get("shard")
        if own:  # a weight that waits for FSDP
            return own
        mesh = getattr(tensor, "device_mesh", None)
        placements = getattr(tensor, "placements", ())
        if mesh is None:
            return cls(tensor.detach(), tensor.shape, tensor.device)
        with torch.no_grad():
            values = tensor.to_local().detach()  # type: ignore[attr-defined]
        device = torch.device(mesh.device_type)
        split = [axis for axis, placement in enumerate(placements) if not placement.is_replicate()]
        if not split:
            return cls(values, tensor.shape, device)
        if len(split) > 1 or not placements[split[0]].is_shard(0):
            raise ValueError(f"only tensors that are split by rows can be read in shards, not {placements}")
        group = mesh.get_group(split[0])
        return cls(values, tensor.shape, device, _first_element(tensor.shape, group), group)

    @classmethod
    def empty(cls, like: Tensor, device: torch.device, kept_on: torch.device) -> Self:
        """Room for this rank's part of a tensor that all ranks share."""
        group: Any = dist.group.WORLD
        rows = len(range(len(like))[_rows(like.shape, group)])
        values = torch.empty(rows, *like.shape[1:], dtype=like.dtype, device=kept_on)
        return cls(values, like.shape, device, _first_element(like.shape, group), group)

    def part_of(self, whole: Tensor) -> Tensor:
        return whole[_rows(self.shape, self.group)] if self.group else whole

    def normal(self, key: str, std: float) -> Tensor:
        """This shard's part of `noise.normal` in the whole shape."""
        return noise.normal(key, self.values.shape, std, self.device, self.start)

    def summed(self, summary: Tensor) -> Tensor:
        """The sum of every rank's summary of its own shard. All of them must call this."""
        if self.group:
            dist.all_reduce(summary := summary.to(self.device), group=self.group)
        return summary

    def anywhere(self, holds: Callable[[Tensor], Tensor] = Tensor.bool) -> bool:
        """Whether any element of the whole tensor passes this test."""
        return bool(self.summed(holds(self.values).any().int()))

    def strided(self, stride: int) -> Tensor:
        """Every `stride`th element of the whole tensor, in fp32."""
        own = self.values.flatten()[-self.start % stride :: stride]
        sample = torch.zeros(math.ceil(self.shape.numel() / stride), device=self.device)
        sample[math.ceil(self.start / stride) :][: len(own)] = own
        return self.summed(sample)

    def whole(self) -> Tensor:
        """Gather the tensor from all ranks."""
        if not self.group:
            return self.values
        most = math.ceil(self.shape[0] / self.group.size())
        padded, whole = (
            torch.zeros(rows, *self.shape[1:], dtype=self.values.dtype, device=self.device)
            for rows in (most, most * self.group.size())
        )
        padded[: len(self.values)] = self.values
        dist.all_gather(list(whole.chunk(self.group.size())), padded, self.group)
        return whole[: self.shape[0]]


def local(tensor: Tensor) -> Tensor:
    """The values that this rank holds."""
    return Shard.of(tensor).values


def _rows(shape: torch.Size, group: Any) -> slice:
    """This rank's rows. As with `torch.chunk`, the last ranks may have fewer, or none."""
    most = math.ceil(shape[0] / group.size())
    return slice(min(shape[0], most * group.rank()), most * (group.rank() + 1))


def _first_element(shape: torch.Size, group: Any) -> int:
    return _rows(shape, group).start * shape[1:].numel()

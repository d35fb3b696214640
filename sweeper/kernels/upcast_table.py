"""A frozen matrix that reads as fp32, and is upcast only in the rows that are asked for."""

from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from sweeper.kernels.lazy import LazyTensor, aten


class UpcastTable(LazyTensor):
    """Serves lookups and slices from the stored matrix. Any other use upcasts all of it, once."""

    stored: Tensor

    @classmethod
    def of(cls, stored: Tensor, device: torch.device) -> Self:
        stored = stored.detach()
        form = torch.empty_like(stored, dtype=torch.float32, device="meta")
        device = torch.empty(0, device=device).device  # with its index, as the upcast matrix will have it
        table = cls.like(form, device, partial(stored.to, device, torch.float32, copy=True))
        table.stored = stored
        return table

    def shortcut(self, operator: Any, args: Any, kwargs: Any) -> Tensor | None:
        if operator is aten.slice.Tensor:
            return operator(self.stored, *args).to(self.device, self.dtype)
        if operator is aten.embedding.default:
            return operator(self.stored, args[0].to(self.stored.device)).to(self.device, self.dtype)
        return None

"""A frozen matrix that reads as fp32, and is upcast only in the rows that are asked for."""

from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten


class UpcastTable(Tensor):
    """Serves lookups and slices from the stored matrix. Any other use upcasts all of it, once."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    stored: Tensor

    def __new__(cls, stored: Tensor, device: torch.device) -> Self:
        table = Tensor._make_wrapper_subclass(cls, stored.shape, stored.stride(), dtype=torch.float32, device=device)
        table.stored = stored.detach()
        return table

    @cached_property
    def whole(self) -> Tensor:
        return self.stored.to(self.device, self.dtype)

    def data_ptr(self) -> int:
        """Triton's kernels read their arguments through this."""
        return self.whole.data_ptr()

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        table = args[0]
        if isinstance(table, cls) and "whole" not in vars(table):  # which may have been written since
            if operator is aten.slice.Tensor:
                return operator(table.stored, *args[1:]).to(table.device, table.dtype)
            if operator is aten.embedding.default:
                return operator(table.stored, args[1].to(table.stored.device)).to(table.device, table.dtype)
        args, kwargs = tree_map_only(cls, lambda each: each.whole, (args, kwargs or {}))
        return operator(*args, **kwargs)

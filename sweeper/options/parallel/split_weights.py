"""Weights of which each rank keeps only its own rows, from the moment they are loaded until FSDP takes them over.

Options run the model before it is final, and FSDP can wrap only a final one. Until then, an operator that reads such a
weight gathers it, and drops it again. So all ranks must do the same to their models, in the same order.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._pytree import tree_leaves, tree_map_only

from sweeper.errors import Unsupported
from sweeper.kernels.shards import Shard

aten = torch.ops.aten
View = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Splitting:
    """Where a rank computes, and where it keeps its rows."""

    device: torch.device
    kept_on: torch.device

    def of(self, whole: Tensor) -> "SplitWeight":
        shard = Shard.empty(whole, self.device, self.kept_on)
        shard.values.copy_(shard.part_of(whole.detach()))
        return SplitWeight(shard)

    def seeded(self, like: Tensor, key: str, std: float) -> "SplitWeight":
        shard = Shard.empty(like, self.device, torch.device("meta"))
        return SplitWeight(replace(shard, values=shard.normal(key, std).to(self.kept_on)))

    @contextmanager
    def on_arrival(self) -> Iterator[None]:
        """Split each matrix as a loader puts it into a model. A memory-mapped file is read only for these rows."""

        def split(module: nn.Module, name: str, weight: Tensor | None) -> Tensor | None:
            if weight is None or weight.is_meta or weight.ndim < 2 or isinstance(weight, SplitWeight):
                return None
            own = nn.Parameter(self.of(weight), weight.requires_grad)
            vars(own).update(vars(weight))  # transformers marks what it has loaded
            return own

        with register_module_parameter_registration_hook(split):  # type: ignore[arg-type]  # it does use what is returned
            yield


class SplitWeight(Tensor):
    """It has the whole tensor's shape, and acts as that tensor does."""

    source: Shard
    view_of_whole: View | None
    shard: Shard | None  # for `Shard.of`; a view has none of its own

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, source: Shard, view: View | None = None) -> "SplitWeight":
        meta = (view or Tensor.detach)(_on_meta(source))
        device = torch.empty(0, device=source.device).device  # with its index
        own: Any = Tensor._make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=device
        )
        own.source = source
        own.view_of_whole = view
        own.shard = None if view else source
        return own

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first: Any = args[0] if args else None
        kwargs = kwargs or {}
        if isinstance(first, cls) and func is aten.detach.default:
            return cls(first.source, first.view_of_whole)
        if isinstance(first, cls) and func.is_view:
            return first._viewed(lambda tensor: func(tensor, *args[1:], **kwargs))
        is_copy = func in (aten._to_copy.default, aten.clone.default)
        if is_copy and first.shard and kwargs.get("device", first.device).type == first.device.type:
            return cls(replace(first.shard, values=first.shard.values.to(kwargs.get("dtype"), copy=True)))

        sources = {id(each.source): each.source for each in tree_leaves((args, kwargs)) if isinstance(each, cls)}
        wholes = {key: source.whole() for key, source in sources.items()}
        gathered = tree_map_only(cls, lambda each: each._in(wholes[id(each.source)]), (args, kwargs))
        output = func(*gathered[0], **gathered[1])
        if func._schema.is_mutable:
            for key, source in sources.items():
                source.values.copy_(source.part_of(wholes[key]))
        return output

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if not (isinstance(value, SplitWeight) and value.shard):
            value = Splitting(self.source.device, self.source.values.device).of(value)
        torch._C.TensorBase.data.__set__(self, value)  # type: ignore[attr-defined]
        self.source = value.source
        self.view_of_whole = None
        self.shard = value.shard

    def data_ptr(self) -> int:
        raise Unsupported("a kernel reads a weight's memory itself, and under FSDP that is there only during a step")

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = self.detach().clone()
        memo[id(self)] = nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy
        return memo[id(self)]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"SplitWeight({list(self.shape)}, {self.dtype})"

    def _in(self, whole: Tensor) -> Tensor:
        return self.view_of_whole(whole) if self.view_of_whole else whole

    def _viewed(self, view: Callable[[Tensor], Any]) -> Any:
        """A view, or a list of them. It is taken again from each gathered tensor, so that a write reaches the rows."""
        source = self.source
        earlier = self.view_of_whole or Tensor.detach

        def one(index: int, whole: Tensor) -> Tensor:
            return tree_leaves(view(earlier(whole)))[index]

        views = view(earlier(_on_meta(source)))
        if isinstance(views, Tensor):
            return SplitWeight(source, partial(one, 0))
        return [SplitWeight(source, partial(one, index)) for index in range(len(views))]


def _on_meta(shard: Shard) -> Tensor:
    return torch.empty(shard.shape, dtype=shard.values.dtype, device="meta")

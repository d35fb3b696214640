"""A tensor that has a shape and a dtype, and gets its values and its memory when something first reads them."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
# What Python and autograd ask about a shape. A C++ extension, which reads memory without any operator, asks for
# `size`, `numel` or `stride` instead. Those are missing here, so that they count as reading the values.
SHAPE_QUERIES = {
    aten.dim.default,
    aten.sym_size.default,
    aten.sym_numel.default,
    aten.sym_stride.default,
    aten.sym_storage_offset.default,
    aten.is_contiguous.default,
}


class LazyTensor(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    form: Tensor
    compute: Callable[[], Tensor]

    @classmethod
    def like(cls, form: Tensor, device: torch.device, compute: Callable[[], Tensor]) -> Self:
        """`form` is a meta tensor with the shape, the strides and the dtype of what `compute` returns."""
        lazy = Tensor._make_wrapper_subclass(
            cls, form.shape, form.stride(), dtype=form.dtype, device=device, dispatch_sizes_strides_policy="sizes"
        )
        lazy.form = form
        lazy.compute = compute
        torch._C._set_throw_on_mutable_data_ptr(lazy)  # an extension that asks for no size would read a null pointer
        return lazy

    @cached_property
    def computed(self) -> Tensor:
        """The values, as a plain tensor whose memory this one shares from now on."""
        values = self.compute()
        torch._functionalize_unsafe_set(self, values)
        return values

    @property
    def is_computed(self) -> bool:
        return "computed" in vars(self)

    def shortcut(self, operator: Any, args: Any, kwargs: Any) -> Tensor | None:
        """The operator's result on this tensor and these further arguments, if it does not need all the values."""
        return None

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = args[0] if args else None
        if isinstance(first, cls) and operator in SHAPE_QUERIES:
            return operator(first.form, *args[1:], **kwargs)
        if isinstance(first, cls) and not first.is_computed:  # computed values may have been written since
            result = first.shortcut(operator, args[1:], kwargs)
            if result is not None:
                return result
        args, kwargs = tree_map_only(LazyTensor, lambda each: each.computed, (args, kwargs))
        return operator(*args, **kwargs)

    def data_ptr(self) -> int:
        """Triton's kernels read their arguments through this."""
        return self.computed.data_ptr()

    def tolist(self) -> Any:
        return self.computed.tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.computed.numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.computed.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.computed.clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.computed)

"""Tensors whose rows at padded positions have not been computed, and are as soon as anything could tell.

A few operations provably keep those rows apart, or discard them. Any other gets the complete tensor.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map_only

from sweeper.kernels.generators import Generators
from sweeper.models.pending import Pending

ATTRIBUTES = {"shape", "dtype", "device", "ndim", "layout", "is_cuda", "is_cpu", "is_meta"}
ATTRIBUTES |= {"requires_grad", "grad_fn", "output_nr"}
QUESTIONS = {"size", "dim", "numel", "__len__", "is_floating_point", "is_contiguous", "element_size"}
LIKE_FIRST = {"zeros_like", "ones_like", "new_zeros", "new_ones", "new_full", "new_tensor"}
LIKE_SECOND = {"expand_as", "type_as", "view_as", "to"}
RESHAPING = {"view", "reshape", "flatten", "unflatten", "contiguous"}  # these keep the order of the values
CASTS = {"to", "float", "double", "half", "bfloat16", "clone"}
ROW_BY_ROW = {*CASTS, "linear", "layer_norm", "dropout", "gelu", "relu", "silu", "tanh", "add", "mul", "div"}

_UNPROVEN = object()


class Gaps(Pending):
    """The gaps in one call's outputs, and in all that is derived from them."""

    def __init__(self, on_read: Callable[[], None]) -> None:
        super().__init__()
        self.are_read = False
        self._on_read = on_read
        self._tensors: list[weakref.ref[Gapped]] = []

    def mark(self, values: Tensor, missing: Tensor, complete: Callable[[], Tensor]) -> "Gapped":
        """`missing` is true where `values` are not the real ones. `complete` returns those."""
        gapped = _AsGapped.apply(values)
        gapped.gaps = self
        gapped.missing = missing.to(values.device).expand(values.shape)
        gapped.complete = cache(partial(_in_modes, present_modes(values.device), complete))
        self._tensors.append(weakref.ref(gapped))
        return gapped

    def fill(self) -> None:
        """Complete all tensors at once, since the operation that reads one may also write to it."""
        if self.are_read:
            return
        self.are_read = True
        self._on_read()
        with self.with_earlier_weights():
            for reference in self._tensors:
                gapped = reference()
                if gapped is not None:
                    gapped.present.data.copy_(gapped.complete().detach())  # for any backward pass that has saved it
        self.end_waiting()


class Gapped(Tensor):
    gaps: Gaps
    present: Tensor  # a plain tensor on the same storage
    missing: Tensor
    complete: Callable[[], Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            gapped = [each for each in tree_leaves((args, kwargs)) if isinstance(each, cls)]
            if func is Tensor.__hash__:
                return id(args[0])
            if _reads_no_value(func, args, gapped):
                return _on_present(func, args, kwargs)
            if len(gapped) == 1 and not gapped[0].gaps.are_read:
                result = _without_reading(gapped[0], func, args, kwargs)
                if result is not _UNPROVEN:
                    return result
        for each in gapped:
            each.gaps.fill()
        return _on_complete(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Only TorchScript and C++ get here. Autograd has linked their result to `present`, which `fill` completes."""
        with torch.overrides.enable_reentrant_dispatch():
            for each in tree_leaves((args, kwargs)):
                if isinstance(each, cls) and "gaps" in vars(each):  # autograd asks for its size before it is marked
                    each.gaps.fill()
        return _on_present(func, args, kwargs or {})


class _AsGapped(torch.autograd.Function):
    """Wraps values in a `Gapped` whose size queries from C++ go through `__torch_dispatch__`.

    A C++ extension reads memory without any operator. It asks for the size before that, which fills the gaps.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Gapped:
        gapped = Tensor._make_subclass(Gapped, values.detach(), dispatch_sizes_strides_policy="sizes")  # type: ignore[call-arg]
        gapped.present = values
        return gapped

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return upstream


def present_modes(device: torch.device) -> Callable[[], AbstractContextManager[None]]:
    """Returns a block in which gradients and autocast are as they are now."""
    with_gradients = torch.is_grad_enabled()
    autocast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)

    @contextmanager
    def modes() -> Iterator[None]:
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(with_gradients),
            torch.autocast(device.type, *autocast, cache_enabled=False),
        ):
            yield

    return modes


def _in_modes(modes: Callable[[], AbstractContextManager[None]], compute: Callable[[], Tensor]) -> Tensor:
    with modes():
        return compute()


def _on_present(func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(Gapped, lambda each: each.present, (args, kwargs))
    return func(*args, **kwargs)


def _on_complete(func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(Gapped, lambda each: each.complete(), (args, kwargs))
    return func(*args, **kwargs)


def _reads_no_value(func: Any, args: Any, gapped: list[Gapped]) -> bool:
    name = func.__name__
    if name == "__get__":
        return getattr(func.__self__, "__name__", "") in ATTRIBUTES
    if name in LIKE_SECOND:
        return not isinstance(args[0], Gapped)
    return name in QUESTIONS or (name in LIKE_FIRST and len(gapped) == 1 and args[0] is gapped[0])


def _without_reading(gapped: Gapped, func: Any, args: Any, kwargs: Any) -> Any:
    """The operation's result, if it is certain that the values in the gaps change no other value."""
    if _discards_gaps(gapped, func, args, kwargs):
        return _on_present(func, args, kwargs)
    name = func.__name__
    may_be_in_custom_function = gapped.requires_grad and not torch.is_grad_enabled()  # whose graph is not ours to make
    if not args or args[0] is not gapped or may_be_in_custom_function or not _misses_whole_rows(gapped.missing):
        return _UNPROVEN
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:  # `_AsGapped` has no such forms
        return _UNPROVEN
    if name not in {"__getitem__", *RESHAPING, *ROW_BY_ROW} or kwargs.get("out") is not None:
        return _UNPROVEN
    if kwargs.get("inplace") or (name == "layer_norm" and len(args[1]) > 1):
        return _UNPROVEN

    device = gapped.device.type
    if func is F.linear and torch.is_autocast_enabled(device) and gapped.dtype is torch.float32:
        # Autocast's own copy would be saved for the backward pass, out of the reach of `fill`.
        narrow = _without_reading(gapped, Tensor.to, (gapped, torch.get_autocast_dtype(device)), {})
        return _without_reading(narrow, func, (narrow, *args[1:]), kwargs)

    complete = partial(_on_complete, func, args, kwargs)
    if name == "dropout":
        complete = partial(_in_modes, Generators(gapped.device).replayed, complete)
    result = _on_present(func, args, kwargs)
    rows = gapped.missing[..., :1]
    if name == "__getitem__":
        missing = gapped.missing[args[1]]
        if not (missing[..., :1] if _misses_whole_rows(missing) else missing).any():
            return result
    elif name in RESHAPING and result.shape[-1:] == gapped.present.shape[-1:]:
        missing = rows.reshape(*result.shape[:-1], 1)
    elif name in ROW_BY_ROW and result.shape[:-1] == gapped.present.shape[:-1]:
        missing = rows
    else:
        return _UNPROVEN
    return gapped.gaps.mark(result, missing, complete)


def _discards_gaps(gapped: Gapped, func: Any, args: Any, kwargs: Any) -> bool:
    """Whether the operation multiplies them by zero, overwrites them, or takes a loss that ignores them."""
    name = func.__name__
    if name == "mul" and len(args) == 2 and not kwargs:
        factor = args[1] if args[0] is gapped else args[0]
        if not isinstance(factor, Tensor) or factor.requires_grad:
            return False
        is_kept = factor != 0
    elif name == "masked_fill" and len(args) > 1 and args[0] is gapped:
        is_kept = ~args[1]
    elif func is F.cross_entropy and args[0] is gapped and (gapped.present.ndim, args[1].ndim) == (2, 1):
        is_kept = (args[1] != kwargs["ignore_index"])[:, None]
    else:
        return False
    missing = gapped.missing[..., :1] if _misses_whole_rows(gapped.missing) else gapped.missing
    return not (missing & is_kept.to(missing.device)).any()


def _misses_whole_rows(missing: Tensor) -> bool:
    return missing.ndim > 0 and missing.stride(-1) == 0

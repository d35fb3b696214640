"""Tensors whose values at padded positions have not been computed, and are as soon as anything could tell.

The operations of `gap_rules` provably keep those values apart, or discard them. Any other gets the complete tensor.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from sweeper.kernels.generators import Generators
from sweeper.kernels.lazy import SHAPE_QUERIES
from sweeper.models import gap_rules
from sweeper.models.pending import Pending

ATTRIBUTES = {"shape", "dtype", "device", "ndim", "layout", "is_cuda", "is_cpu", "is_meta"}
ATTRIBUTES |= {"requires_grad", "grad_fn", "output_nr"}
QUESTIONS = {"size", "dim", "numel", "__len__", "is_floating_point", "is_contiguous", "element_size"}
LIKE_FIRST = {"zeros_like", "ones_like", "new_zeros", "new_ones", "new_full", "new_tensor"}
LIKE_SECOND = {"expand_as", "type_as", "view_as", "to"}

Modes = Callable[[], AbstractContextManager[None]]


class Gaps(Pending):
    """The gaps in one call's outputs, and in all that is derived from them."""

    def __init__(self, on_read: Callable[[], None], completes: bool = True, hold_real_values: bool = False) -> None:
        """Unless it `completes` them, the gaps keep their present values, and only show whether anything reads them."""
        super().__init__()
        self.are_read = False
        self.hold_real_values = hold_real_values
        self._completes = completes
        self._on_read = on_read
        self._tensors: list[weakref.ref[Gapped]] = []

    def needs(self, weight: Tensor) -> bool:
        return self._completes

    def mark(
        self, values: Tensor, missing: Tensor, complete: Callable[[], Tensor], origin: "_Call | None" = None
    ) -> "Gapped":
        """`missing` is true where `values` are not the real ones. `complete` returns those.

        `origin` is the call that has made them from other tensors with gaps.
        """
        origin = origin or _Call(torch.clone, (values,), {}, present_modes(values.device))
        operands = origin.tensors if values.requires_grad else []
        gapped = _AsGapped.apply(values.detach(), origin, *operands)
        gapped.gaps = self
        gapped.present = values
        gapped.missing = gap_rules.compact(missing).to(values.device).expand(values.shape)
        gapped.compute = partial(_in_modes, present_modes(values.device), complete)
        self._tensors.append(weakref.ref(gapped))
        return gapped

    def fill(self) -> None:
        """Complete all tensors at once, since the operation that reads one may also write to it."""
        if self.are_read:
            return
        self.are_read = True
        self._on_read()
        alive = [gapped for gapped in (reference() for reference in self._tensors) if gapped is not None]
        with _outside_transforms(), self.with_earlier_weights():
            for gapped in alive:  # each comes after those that it was made from
                gapped.whole = gapped.present
                if self._completes:
                    gapped.whole = gapped.compute()
                    gapped.present.data.copy_(gapped.whole.detach())  # for code that reads its memory
                del gapped.compute
        self.end_waiting()


class Gapped(Tensor):
    gaps: Gaps
    present: Tensor  # a plain tensor on the same storage
    missing: Tensor
    compute: Callable[[], Tensor]  # until the gaps are filled
    whole: Tensor  # from then on

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            gapped = [each for each in tree_leaves((args, kwargs)) if isinstance(each, cls)]
            if func is Tensor.__hash__:
                return id(args[0])
            if _reads_no_value(func, args, gapped) and not _is_in_custom_function():
                return _on_present(func, args, kwargs)
            is_tried = set(types) <= {cls, Tensor} and _may_follow_rule(gapped, func, args, kwargs)
            result = _by_rule(gapped[0].gaps, func, args, kwargs) if is_tried else None
            if result is not None:
                return result
        args, kwargs = tree_map_only(Gapped, whole_of, (args, kwargs))
        with _outside_transforms() if is_tried else nullcontext():  # a checkpoint has seen the call once already
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Only TorchScript, C++ and autograd get here. `_AsGapped` takes the gradient of what they compute."""
        if func not in SHAPE_QUERIES:
            with torch.overrides.enable_reentrant_dispatch():
                tree_map_only(Gapped, whole_of, (args, kwargs))
        return _on_present(func, args, kwargs or {})


def whole_of(tensor: Tensor) -> Tensor:
    """The real values of any tensor, as a plain one."""
    if not isinstance(tensor, Gapped):
        return tensor
    tensor.gaps.fill()
    return tensor.whole


class _Call:
    """A call of one of torch's functions, which can be made again on other tensors."""

    def __init__(self, function: Any, args: Any, kwargs: Any, modes: Modes) -> None:
        self.function = function
        self.modes = modes
        self._leaves, self._structure = tree_flatten((args, kwargs))
        self.tensors = [each for each in self._leaves if isinstance(each, Tensor)]

    def on(self, tensors: list[Tensor]) -> Tensor:
        given = iter(tensors)
        leaves = [next(given) if isinstance(each, Tensor) else each for each in self._leaves]
        args, kwargs = tree_unflatten(leaves, self._structure)
        with self.modes():
            return self.function(*args, **kwargs)

    def completed(self) -> Tensor:
        return self.on(list(map(whole_of, self.tensors)))


class _AsGapped(torch.autograd.Function):
    """Wraps values in a `Gapped` whose size queries from C++ go through `__torch_dispatch__`.

    A C++ extension reads memory without any operator. It asks for the size before that, which fills the gaps.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor, origin: _Call, *operands: Tensor) -> Gapped:
        ctx.origin = origin
        gapped = Tensor._make_subclass(Gapped, values, dispatch_sizes_strides_policy="sizes")  # type: ignore[call-arg]
        gapped.present = values
        return gapped

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        """Only what has bypassed `__torch_function__` leads here. The gradient is taken at the values that it read."""
        with torch.enable_grad():
            operands = [each.view_as(each) for each in map(_as_read, ctx.origin.tensors)]
        result = ctx.origin.on(operands)
        wanted = [each for each in operands if each.requires_grad]
        found = iter(
            torch.autograd.grad(result, wanted, upstream, create_graph=torch.is_grad_enabled(), allow_unused=True)
        )
        return None, None, *(next(found) if each.requires_grad else None for each in operands)


def present_modes(device: torch.device) -> Modes:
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


def _in_modes(modes: Modes, compute: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    with modes():
        return compute(*args, **kwargs)


def _as_read(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Gapped):
        return tensor
    return tensor.whole if tensor.gaps.are_read else tensor.present


def _on_present(func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(Gapped, lambda each: each.present, (args, kwargs))
    return func(*args, **kwargs)


def _reads_no_value(func: Any, args: Any, gapped: list[Gapped]) -> bool:
    name = func.__name__
    if name == "__get__":
        return getattr(func.__self__, "__name__", "") in ATTRIBUTES
    if name in LIKE_SECOND:
        return not isinstance(args[0], Gapped)
    return name in QUESTIONS or (name in LIKE_FIRST and len(gapped) == 1 and args[0] is gapped[0])


def _is_in_custom_function() -> bool:
    """Its graph is not ours to make, and it may hand the memory to a kernel. Unlike `no_grad`, it stops forward AD."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def _by_rule(gaps: Gaps, func: Any, args: Any, kwargs: Any) -> Tensor | None:
    """The operation's result, if it is certain which of its values the gaps change."""
    name = func.__name__
    device = next(each.present.device for each in args if isinstance(each, Gapped))
    again = partial(_in_modes, Generators(device).replayed, func) if name == "dropout" else func
    plain = tree_map_only(Gapped, lambda each: each.present, args)
    result = func(*plain, **kwargs)
    masks = [each.missing if isinstance(each, Gapped) else None for each in args]
    operation = gap_rules.Operation(func, plain, kwargs, masks, result)
    missing = gap_rules.RULES[name](operation) if isinstance(result, Tensor) else None
    if missing is None:
        return None
    if name in gap_rules.DISCARDING and not gap_rules.compact(missing).any():
        return result
    args, kwargs = tree_map_only(Tensor, _as_it_is_now, (args, kwargs))
    origin = _Call(again, args, kwargs, present_modes(device))
    return gaps.mark(result, missing, origin.completed, origin)


def _may_follow_rule(gapped: list[Gapped], func: Any, args: Any, kwargs: Any) -> bool:
    gaps = gapped[0].gaps
    if func.__name__ not in gap_rules.RULES or kwargs.get("inplace") or kwargs.get("out") is not None:
        return False
    are_positional = len(gapped) == sum(isinstance(each, Gapped) for each in args)
    if gaps.are_read or not are_positional or any(each.gaps is not gaps for each in gapped):
        return False
    if gaps.earlier and any(map(_is_weight, tree_leaves((args, kwargs)))):  # `fill` would take it for the earlier one
        return False
    is_transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return not (is_transformed or _is_in_custom_function() or torch.is_inference_mode_enabled())


@contextmanager
def _outside_transforms() -> Iterator[None]:
    """A block that no `torch.func` transform sees, nor a checkpoint, whose two runs must save the same tensors."""
    has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    unseen = saved_tensors_hooks(Tensor.detach, lambda saved: saved) if has_hooks else nullcontext()
    with temporarily_clear_interpreter_stack(), unseen:
        yield


def _is_weight(value: object) -> bool:
    if not isinstance(value, Tensor) or isinstance(value, Gapped):
        return False
    return isinstance(value, nn.Parameter) or isinstance(value._base, nn.Parameter)


def _as_it_is_now(operand: Tensor) -> Tensor:
    """The script may write to an operand before the gaps are filled. `Pending` keeps the values of weights."""
    return operand if isinstance(operand, Gapped) or _is_weight(operand) else operand.clone()

"""Tensors whose values at padded positions have not been computed, and are as soon as anything could tell.

The operations of `gap_rules` provably keep those values apart, or discard them. Any other gets the complete tensor.
The gaps are filled in place, so views and in-place operations behave as they do on any tensor.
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
from torch.autograd.grad_mode import _unsafe_preserve_version_counter
from torch.autograd.graph import increment_version, saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from sweeper.kernels.generators import Generators
from sweeper.kernels.lazy import SHAPE_QUERIES
from sweeper.models import gap_rules
from sweeper.models.pending import Pending
from sweeper.models.recomputation import Recomputation, present_modes

ATTRIBUTES = {"shape", "dtype", "device", "ndim", "layout", "is_cuda", "is_cpu", "is_meta"}
ATTRIBUTES |= {"requires_grad", "grad_fn", "output_nr"}
QUESTIONS = {"size", "dim", "numel", "__len__", "is_floating_point", "is_contiguous", "element_size"}
LIKE_FIRST = {"zeros_like", "ones_like", "new_zeros", "new_ones", "new_full", "new_tensor"}
LIKE_SECOND = {"expand_as", "type_as", "view_as", "to"}
SETTING_REQUIRES_GRAD = Tensor.detach_, Tensor.requires_grad_, vars(torch._C.TensorBase)["requires_grad"].__set__
SETTING_HOOKS = vars(torch._C.TensorBase)["_backward_hooks"].__set__


class Gaps(Pending):
    """The gaps in one call's outputs, and in all that is derived from them."""

    def __init__(self, on_read: Callable[[], None], completes: bool = True, hold_real_values: bool = False) -> None:
        """Unless it `completes` them, the gaps keep their present values, and only show whether anything reads them."""
        super().__init__()
        self.are_read = False
        self.completes = completes
        self.hold_real_values = hold_real_values
        self._on_read = on_read
        self._tensors: list[weakref.ref[Gapped]] = []

    def needs(self, weight: Tensor) -> bool:
        return self.completes

    def mark(self, values: Tensor, missing: Tensor, complete: Callable[[], Tensor] | None = None) -> "Gapped":
        """`missing` is true where `values` are not the real ones, which `complete` returns.

        Once the gaps are read, the graph of `values` has to be right for them too.
        """
        with torch.enable_grad(), _MakingGapped():  # a view from `no_grad` could never get a graph
            gapped = torch.ops.aten.alias.default(values)
        gapped.gaps = self
        gapped.missing = gap_rules.compact(missing).to(values.device).expand(values.shape)
        gapped.origins = []
        if complete and self.completes:
            gapped.complete = partial(_in_block, present_modes(values.device), complete)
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
                memory = gapped.present.data
                memory.copy_(torch.where(gapped.missing, gapped.complete().detach(), memory))
                del gapped.complete
        self.end_waiting()


class Gapped(Tensor):
    """To autograd it is a view of `present`, so it follows whatever is written to that."""

    gaps: Gaps
    present: Tensor
    missing: Tensor
    origins: list["Gapped"]  # which have to be filled before it
    complete: Callable[[], Tensor]  # until the gaps are filled, unless its memory is an origin's

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            gapped = [each for each in tree_leaves((args, kwargs)) if isinstance(each, cls)]
            if func is Tensor.__hash__:
                return id(args[0])
            if func == SETTING_HOOKS:  # autograd is renewing the view's graph, and holds a lock on it
                return func(*args)
            if _reads_no_value(func, args, gapped) and not _is_in_custom_function():
                return _on_present(func, args, kwargs)
            is_tried = set(types) <= {cls, Tensor} and _may_follow_rule(gapped, func, args, kwargs)
            result = _by_rule(func, args, kwargs) if is_tried else None
            if result is not None:
                return result
        for each in gapped:
            each.gaps.fill()
        with _outside_transforms() if is_tried else nullcontext():  # a checkpoint has seen the call once already
            result = _on_present(func, args, kwargs)
        if func in SETTING_REQUIRES_GRAD:
            _renew_graph(gapped[0])
        if _is_in_custom_function():  # which has to return the very tensor that it has marked as written
            return next((each for each in gapped if each.present is result), result)
        return result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Only TorchScript, C++ and autograd get here."""
        if func not in SHAPE_QUERIES:
            with torch.overrides.enable_reentrant_dispatch():
                tree_map_only(Gapped, whole_of, (args, kwargs))
        return _on_present(func, args, kwargs or {})


def whole_of(tensor: Tensor) -> Tensor:
    """The real values of any tensor, as a plain one."""
    if not isinstance(tensor, Gapped):
        return tensor
    tensor.gaps.fill()
    return tensor.present


class _MakingGapped(TorchDispatchMode):
    """Makes a view a `Gapped`, whose size queries from C++ go through `__torch_dispatch__`.

    A C++ extension reads memory without any operator. It asks for the size before that, which fills the gaps.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten.alias.default:  # autograd asks the view for its shape
            return _on_present(func, args, kwargs or {})
        gapped = Tensor._make_subclass(Gapped, args[0], dispatch_sizes_strides_policy="sizes")  # type: ignore[call-arg]
        gapped.present = args[0]
        return gapped


def _in_block(
    block: Callable[[], AbstractContextManager[None]], compute: Callable[..., Tensor], *args: Any, **kwargs: Any
) -> Tensor:
    with block():
        return compute(*args, **kwargs)


def _present(arguments: Any) -> Any:
    return tree_map_only(Gapped, lambda each: each.present, arguments)


def _on_present(func: Any, args: Any, kwargs: Any) -> Any:
    return func(*_present(args), **_present(kwargs))


def _renew_graph(view: Gapped) -> None:
    """Autograd connects a view to its base anew only when it finds another version."""
    with torch._C.DisableTorchFunctionSubclass(), _unsafe_preserve_version_counter(view.present):
        increment_version(view.present)
        view.grad_fn  # noqa: B018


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


def _by_rule(func: Any, args: Any, kwargs: Any) -> Tensor | None:
    """The operation's result, if it is certain which of its values the gaps change."""
    name = func.__name__
    first = next(each for each in args if isinstance(each, Gapped))
    again = partial(_in_block, Generators(first.present.device).replayed, func) if name == "dropout" else func
    plain = _present(args)
    result = func(*plain, **kwargs)
    if result is first.present:
        return first
    masks = [each.missing if isinstance(each, Gapped) else None for each in args]
    operation = gap_rules.Operation(func, plain, kwargs, masks, result)
    with torch.no_grad():  # or a checkpoint would count what the rule saves
        missing = gap_rules.RULES[name](operation) if isinstance(result, Tensor) else None
    if missing is None:
        return None
    missing = gap_rules.compact(missing).to(result.device)
    if name in gap_rules.DISCARDING and not missing.any():
        return result
    is_view = torch._C._is_alias_of(result, first.present)  # type: ignore[attr-defined]
    if first.gaps.completes and not is_view:
        args, kwargs = tree_map_only(Tensor, partial(_as_it_is_now, operation.mixes_positions), (args, kwargs))
        recomputation = Recomputation(again, _present(args), kwargs, result, missing)
        gapped = first.gaps.mark(recomputation.result, missing, recomputation.run)
    else:
        gapped = first.gaps.mark(result, missing)
    gapped.origins = [each for each in args if isinstance(each, Gapped)]
    return gapped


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


def _as_it_is_now(mixes_positions: bool, operand: Tensor) -> Tensor | None:
    """The script may write to an operand before the gaps are filled. `Pending` keeps the values of weights.

    It can write only the real values of an operand with gaps, through a view that has none.
    """
    if isinstance(operand, Gapped):
        return _by_rule(Tensor.clone, (operand,), {}) if mixes_positions else operand
    return operand if _is_weight(operand) else operand.clone()

"""Noticing that a loss reads the model's outputs in a way that leaves no gradient, such as through `detach()`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils._device import DeviceContext
from torch.utils._pytree import tree_leaves

TO_PYTHON = ("tolist", "numpy")
SHAPE_ONLY = ("_like", "new_", "expand_as", "view_as", "type_as")  # in a function's name


class DetachWatch(TorchFunctionMode):
    """Sees the user's code between calls of the model. Such a read may include padding, and no gradient would tell."""

    def __init__(self) -> None:
        super().__init__()
        self.seen = False
        self._is_on = False
        self._is_entered = False
        self._is_called = False  # meanwhile torch has taken it off its stack of modes, and will put it back

    @contextmanager
    def watching(self, wanted: bool) -> Iterator[None]:
        """Switch it on or off for a block."""
        was_on = self._is_on
        self.switch(wanted)
        try:
            yield
        finally:
            self.switch(was_on)

    def switch(self, on: bool) -> None:
        self._is_on = on
        if self._is_called or on == self._is_entered:
            return
        modes = _get_current_function_mode_stack()
        if on:
            self.__enter__()
        else:  # the script may have entered a mode of its own since
            above = [_pop_mode() for _ in modes[modes.index(self) :]][:-1]
            for mode in reversed(above):
                _push_mode(mode)
        self._is_entered = on

    def watch_until_told(self) -> None:
        """Inside a block of another mode it cannot, since the end of that block would remove this one instead."""
        others = (mode for mode in _get_current_function_mode_stack() if mode is not self)
        if all(isinstance(mode, DeviceContext) for mode in others):
            self.switch(True)
        else:
            self.seen = True

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._is_called = True
        try:
            result = func(*args, **(kwargs or {}))
        finally:
            self._is_called = False
        if not self._is_on:
            return result
        name = getattr(func, "__name__", "")
        if not any(map(_is_activation, tree_leaves((args, kwargs)))) or any(part in name for part in SHAPE_ONLY):
            return result
        tensors = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
        leaves_the_graph = bool(tensors) and not any(each.grad_fn for each in tensors)
        self.seen |= leaves_the_graph or name in TO_PYTHON
        return result


def _is_activation(value: object) -> bool:
    """Whether it was computed from weights, and is more than a loss that is being logged."""
    return isinstance(value, Tensor) and value.grad_fn is not None and value.numel() > 1

"""Noticing that a loss reads the model's outputs in a way that leaves no gradient, such as through `detach()`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

TO_PYTHON = ("tolist", "numpy")
SHAPE_ONLY = ("_like", "new_", "expand_as", "view_as", "type_as")  # in a function's name


class DetachWatch(TorchFunctionMode):
    """Sees the user's code between calls of the model. Such a read may include padding, and no gradient would tell."""

    def __init__(self) -> None:
        super().__init__()
        self.seen = False
        self._is_on = False

    @contextmanager
    def watching(self, wanted: bool) -> Iterator[None]:
        """Switch it on or off for a block."""
        was_on = self._is_on
        self._switch(wanted)
        try:
            yield
        finally:
            self._switch(was_on)

    def _switch(self, on: bool) -> None:
        if on and not self._is_on:
            self.__enter__()
        elif self._is_on and not on:
            self.__exit__(None, None, None)
        self._is_on = on

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling():  # dynamo cannot trace the rest, so a compiled loss may read anything
            self.seen = True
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

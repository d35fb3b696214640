"""What takes the place of a model's `forward` during a training step."""

from collections.abc import Callable
from functools import update_wrapper
from operator import getitem
from typing import Any

import torch
from torch import nn

from sweeper.models import edits

Call = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class StandIn:
    """It sends the model's calls elsewhere. A copy or a pickle of the model gets the model's own in its place."""

    def __init__(self, model: nn.Module, call: Call) -> None:
        self._model = model
        self._call: Call | None = call
        self._forward = model.forward
        self.replaced = vars(model).get("forward", edits.Missing.value)  # what was set on the instance
        update_wrapper(self, self._forward, updated=())
        vars(model)["forward"] = self

    def remove(self) -> None:
        self._call = None  # the script may have wrapped it meanwhile, and then keeps calling it
        if vars(self._model).get("forward") is self:
            edits.put(self._model, ("forward",), self.replaced)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(args, kwargs) if self._call else self._forward(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getitem, ((self._forward,), 0)


def behind(attribute: Any) -> Any:
    """The value that an attribute would have without a stand-in."""
    return attribute.replaced if isinstance(attribute, StandIn) else attribute

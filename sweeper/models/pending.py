"""Outputs that are computed only when they are read, which may be after the optimizer has moved the weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from weakref import WeakSet

import torch
from torch import Tensor

_WAITING: WeakSet["Pending"] = WeakSet()  # those that the script still holds, and has not read


class Pending:
    def __init__(self) -> None:
        self.earlier: dict[Tensor, Tensor] = {}  # by weight: its values in the forward pass, once it is to be updated
        self.has_outlived_step = False
        _WAITING.add(self)

    def needs(self, weight: Tensor) -> bool:
        return True

    def lacking(self, weights: list[Tensor]) -> list[Tensor]:
        return [weight for weight in weights if weight not in self.earlier and self.needs(weight)]

    def fill(self) -> None:
        """Compute the values, and then call `end_waiting`."""
        raise NotImplementedError

    def end_waiting(self) -> None:
        _WAITING.discard(self)
        self.earlier = {}

    @contextmanager
    def with_earlier_weights(self) -> Iterator[None]:
        """The values change places, and not the tensors, since a CUDA graph reads a weight at its address."""
        self._exchange()
        try:
            yield
        finally:
            self._exchange()

    def _exchange(self) -> None:
        for weight, other in self.earlier.items():
            present = weight.detach().clone()
            weight.data.copy_(other)
            other.copy_(present)


def are_waiting() -> bool:
    return bool(_WAITING)


def before_update(weights: list[Tensor], fits: Callable[[int], bool]) -> None:
    """Copy those of these weights that waiting outputs need. If so many bytes do not fit, compute the outputs."""
    needs = {each: each.lacking(weights) for each in _WAITING}
    needed = list(dict.fromkeys(chain.from_iterable(needs.values())))
    if not needed:
        return
    if not fits(sum(weight.nbytes for weight in needed)):
        fill_all()
        return
    with torch.no_grad():
        copies = dict(zip(needed, torch._foreach_mul(needed, 1), strict=True))
    for each, own in needs.items():
        each.earlier |= {weight: copies[weight] for weight in own}


def end_step() -> None:
    """Compute the outputs that outlive a second step, or a script that collects them would collect weights too."""
    for each in list(_WAITING):
        if each.has_outlived_step and each.earlier:
            each.fill()
        each.has_outlived_step = True


def fill_all() -> None:
    for each in list(_WAITING):
        each.fill()

"""Noticing, in about a millisecond, that anything in a model has changed but the values of its tensors."""

from copy import copy
from itertools import chain
from typing import Any

from torch import Tensor, nn

from sweeper.models.edits import own_objects

TENSOR_TABLES = ("_parameters", "_buffers")
# Of nn.Module's many tables, those that decide what a forward or backward pass computes.
MODULE_TABLES = {"_modules", "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"}
IGNORED = vars(nn.Module()).keys() - MODULE_TABLES


class State:
    """The attributes of its modules and configs: train or eval, dropout rates, active adapters, hooks, weights."""

    def __init__(self, model: nn.Module) -> None:
        attributes = list(map(vars, own_objects(model)))
        inner = (value for table in attributes for name, value in table.items() if name not in IGNORED)
        self._live: list[Any] = [*attributes, *(value for value in inner if isinstance(value, dict | list | set))]
        self._copies = list(map(copy, self._live))
        self._tables = [table[name] for table in attributes for name in TENSOR_TABLES if table.get(name)]
        self._tensors = self._identities()

    def holds(self) -> bool:
        try:
            return self._live == self._copies and self._identities() == self._tensors
        except RuntimeError:  # a tensor has been replaced, and the two have no single answer to ==
            return False

    def _identities(self) -> list[tuple[int, int, bool]]:
        tensors = chain.from_iterable(map(dict.values, self._tables))
        return [(id(each), each.data_ptr(), each.requires_grad) for each in tensors if isinstance(each, Tensor)]

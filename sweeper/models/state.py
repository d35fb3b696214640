"""Noticing, quickly enough for every step, that anything in a model has changed but the values of its tensors."""

from copy import copy
from itertools import chain

from torch import Tensor, nn

from sweeper.models.edits import own_objects
from sweeper.models.surroundings import Surroundings
from sweeper.models.traversal import without_subclass_hooks

CONTAINERS = (nn.ModuleDict, nn.ModuleList, nn.ParameterDict)  # which are never called
TENSOR_TABLES = ("_parameters", "_buffers")
# Of nn.Module's many tables, those that decide what a forward or backward pass computes.
MODULE_TABLES = {"_modules", "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"}
IGNORED = vars(nn.Module()).keys() - MODULE_TABLES


class State:
    """The attributes of its modules and configs: train or eval, dropout rates, active adapters, hooks, weights.

    And whatever else the script's own code in it may read.
    """

    def __init__(self, model: nn.Module) -> None:
        owners = own_objects(model)
        attributes = [vars(each) for each in owners if type(each) not in CONTAINERS]
        inner = [value for table in attributes for name, value in table.items() if name not in IGNORED]
        inner += [each._modules for each in owners if type(each) in CONTAINERS]
        containers = [value for value in inner if isinstance(value, dict | list | set)]
        self._empty = [each for each in containers if not each]
        self._live = [*attributes, *filter(None, containers)]
        self._copies = [dict(each) if isinstance(each, dict) else copy(each) for each in self._live]
        self._tables = [table[name] for table in map(vars, owners) for name in TENSOR_TABLES if table.get(name)]
        self._tensors = self._identities()
        self._surroundings = Surroundings(model)

    def holds(self) -> bool:
        if self._surroundings.changed():
            return False
        try:
            return not any(self._empty) and self._live == self._copies and self._identities() == self._tensors
        except RuntimeError:  # a tensor has been replaced, and the two have no single answer to ==
            return False

    def _identities(self) -> list[tuple[int, int, bool]]:
        tensors = chain.from_iterable(map(dict.values, self._tables))
        with without_subclass_hooks():
            return [(id(each), each.data_ptr(), each.requires_grad) for each in tensors if isinstance(each, Tensor)]

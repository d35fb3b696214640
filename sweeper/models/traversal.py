"""Walking a model at every step. torch's own generators build each module's name, and take 6 ms for 2,000 modules."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import chain
from operator import attrgetter, is_, methodcaller
from typing import Any

import torch
from torch import Tensor, nn

_HOOK_TABLES = attrgetter("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def modules_of(model: nn.Module) -> list[nn.Module]:
    """`model.modules()`, in the same order."""
    found: dict[nn.Module, None] = {}
    waiting: list[Any] = [model]
    while waiting:
        module = waiting.pop()
        if module is not None and module not in found:
            found[module] = None
            children = module._modules
            if children:
                waiting += reversed(children.values())
    return list(found)


def parameters_of(model: nn.Module) -> Iterator[nn.Parameter]:
    """`model.parameters()`, in the same order."""
    tables = filter(None, (module._parameters for module in modules_of(model)))
    found = {id(weight): weight for table in tables for weight in table.values() if weight is not None}
    return iter(found.values())


def without_subclass_hooks() -> AbstractContextManager[Any]:
    """A block for reading many tensors' dtypes, flags or addresses. A 4-bit weight would run Python for each."""
    return torch._C.DisableTorchFunctionSubclass()


def trainable_weights(model: nn.Module) -> list[Tensor]:
    return [weight for weight in parameters_of(model) if weight.requires_grad]


def optimized_weights(optimizer: Any) -> list[Tensor]:
    """The optimizer's weights that may get a gradient."""
    return [weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad]


def hooks_gradients(weights: Iterable[Tensor]) -> bool:
    """Whether a hook sees the gradient of each micro-batch. Whoever registered it, it may step an optimizer."""
    return any(weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in weights)


def hooks_backward_pass(model: nn.Module) -> bool:
    """Whether a hook sees each backward pass through the model, as those of Opacus do."""
    on_modules = any(module._backward_hooks or module._backward_pre_hooks for module in modules_of(model))
    return on_modules or hooks_gradients(parameters_of(model))


@contextmanager
def on_new_leaves(model: nn.Module, weights: Iterable[Tensor] | None = None) -> Iterator[list[Tensor]]:
    """Give the trainable weights substitutes on the same storage, which no hook of DDP's or of a user's is tied to."""
    weights = trainable_weights(model) if weights is None else weights
    leaves = {weight: nn.Parameter(weight.detach()) for weight in weights}
    tables: list[dict[str, Any]] = [module._parameters for module in model.modules()]
    places = [(table, name, weight) for table in tables for name, weight in table.items() if weight in leaves]
    try:
        for table, name, weight in places:
            table[name] = leaves[weight]
        yield list(leaves.values())
    finally:
        for table, name, weight in places:
            table[name] = weight


class RememberedModules:
    """A model's modules. It is walked again only if one of them has other children."""

    TABLES: tuple[str, ...] = ("_modules",)

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._walk()

    def modules(self) -> list[nn.Module]:
        self._refresh()
        return self._modules

    def _refresh(self) -> None:
        members = self._read_members()
        if len(members) != len(self._members) or not all(map(is_, members, self._members)):
            self._walk()

    def _walk(self) -> None:
        self._modules = modules_of(self.model)
        self._members = self._read_members()

    def _read_members(self) -> list[object]:
        """All that those tables hold, with no Python run per module."""
        tables = chain.from_iterable(map(attrgetter(name), self._modules) for name in self.TABLES)
        return list(chain.from_iterable(map(methodcaller("values"), filter(None, tables))))


class RememberedParameters(RememberedModules):
    """`model.parameters`, which walks the model again only if one of its modules has other children or weights."""

    TABLES = ("_modules", "_parameters")

    def __call__(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        if not recurse:
            return nn.Module.parameters(self.model, recurse)
        self._refresh()
        return iter(self._weights)

    def _walk(self) -> None:
        super()._walk()
        self._weights = list(parameters_of(self.model))


@contextmanager
def quick_parameters(model: nn.Module, remembered: RememberedParameters) -> Iterator[None]:
    """Give this model the quick form of `parameters`, unless it has one of its own."""
    stock = all(getattr(type(model), name) is getattr(nn.Module, name) for name in ("parameters", "named_parameters"))
    added = stock and "parameters" not in vars(model)
    if added:
        vars(model)["parameters"] = remembered
    try:
        yield
    finally:
        if added:
            del vars(model)["parameters"]


def hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return _HOOK_TABLES(module)


def has_hooks(module: nn.Module) -> bool:
    return any(hook_tables(module))


def hooks_in(model: nn.Module) -> list[Any]:
    """The hooks on all of a model's modules."""
    tables = filter(None, chain.from_iterable(map(_HOOK_TABLES, modules_of(model))))
    return [hook for table in tables for hook in table.values()]


def foreign_hooks(model: nn.Module) -> set[int]:
    """The ids of the hooks on a model's modules, less transformers' own, which work on any batch."""
    tables = (table for module in filter(has_hooks, modules_of(model)) for table in hook_tables(module))
    hooks = (item for table in tables for item in table.items())
    return {key for key, hook in hooks if not getattr(hook, "__module__", "").startswith("transformers.")}

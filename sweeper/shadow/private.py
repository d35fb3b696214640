"""The fp32 copies on which the start-up check computes. Nothing that runs on one reaches the user's model."""

import sys
from collections.abc import Callable, Mapping
from copy import copy
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from sweeper.errors import Unsupported
from sweeper.kernels.shards import Shard, local
from sweeper.libraries import is_users, package_of
from sweeper.models.rebinding import cell_contents
from sweeper.models.surroundings import Surroundings
from sweeper.models.trace import Trace
from sweeper.shadow.copying import (
    COLLECTIONS,
    HOOK_TABLES,
    MAPPINGS,
    Hook,
    ModelCopy,
    Rebinder,
    alias,
    contents,
    same_objects,
    uncompiled,
)
from sweeper.shadow.watching import Watch

OPENED_STD = 0.002
# The operations that write to their first argument, besides `add_` and its like.
IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"}

Leaves = dict[Tensor, nn.Parameter]  # by trainable weight: its substitute


def private_leaves(model: nn.Module) -> Leaves:
    """An fp32 substitute for each trainable weight, so that no hook of the user's or of DDP's sees a gradient.

    It shares the weight's storage where it can. All zeros would hide every gradient behind them, and become noise.
    """
    leaves: Leaves = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            shard = Shard.of(weight)
            all_zeros = not shard.anywhere()
            values = weight.detach().to(torch.float32, copy=all_zeros)
            if all_zeros:
                local(values).copy_(shard.normal(name, OPENED_STD))
            leaves[weight] = nn.Parameter(values)
    return leaves


class PrivateCopy(ModelCopy):
    """A copy with its own leaves, buffers and mutable state. In place of the user's hooks, it notes their calls."""

    rebind: "_Privatiser"

    def __init__(self, model: nn.Module, leaves: Leaves, trusted_hooks: frozenset[int]) -> None:
        model = uncompiled(model)
        self.hook_calls: list[tuple[str, list[torch.Size]]] = []  # each with the shapes that the hook would see
        self._names = {module: name or type(module).__name__ for name, module in model.named_modules()}
        frozen = (weight for weight in model.parameters() if weight not in leaves)
        weights = {weight: alias(weight) for weight in frozen if not _wraps_tensors(weight)} | leaves
        self._buffers = {buffer: _fp32_clone(buffer) for buffer in model.buffers()}
        self._own_tensors = {id(tensor) for tensor in (*weights, *self._buffers)}
        super().__init__(model, weights | self._buffers, self._stand_in, trusted_hooks, _Privatiser)
        self._copied_names = {self.of(module): name for module, name in self._names.items()}

    def watch(self) -> Callable[[], str | None]:
        """Returns a function that names a piece of state that the model has written since now, if there is one."""
        attributes = Watch(self._copied_names)

        def written() -> str | None:
            for edit in attributes.changes():
                if edit.place[0] in HOOK_TABLES and not is_users(edit.after):  # transformers collects outputs so
                    continue
                by_user = is_users(edit.owner) or is_users(edit.owner.forward)
                if by_user or (isinstance(edit.after, Tensor) and edit.after.requires_grad):
                    return f"{self._copied_names[edit.owner]}.{edit.place[-1]}"
            for name, buffer in self.model.named_buffers():
                if _differ(buffer, self._buffers[buffer]):
                    return name
            return self.rebind.written()

        return written

    def guard(self) -> "_Guard":
        """The block in which a forward pass must compute on this copy alone, and in fp32."""
        shared = *self.model.parameters(), *Surroundings(self.model).tensors
        storages = set(map(_storage_of, shared)) - {0}
        return _Guard(self._own_tensors, storages, {id(weight) for weight in self.root.parameters()})

    def dissolve(self) -> None:
        """Let go of its tensors now. Options tie modules into cycles, which only a garbage collection would free."""
        for module in self._copied_names:
            vars(module).clear()
        self.counterparts.clear()
        self._buffers.clear()

    def _stand_in(self, module: nn.Module, hook: Hook) -> Hook:
        return partial(self._note_call, self._names[module])

    def _note_call(self, name: str, _: nn.Module, *given: Any) -> None:
        self.hook_calls.append((name, [leaf.shape for leaf in tree_leaves(given) if isinstance(leaf, Tensor)]))


class _Privatiser(Rebinder):
    """A `Rebinder` that also copies whatever a forward pass could write.

    Tensors, containers, generators and the user's own objects.
    """

    def __init__(self, counterparts: Mapping[int, Any]) -> None:
        super().__init__(counterparts)
        self._tensors: list[tuple[Tensor, Tensor]] = []
        self._holders: list[tuple[Callable[[], list[Any]], list[Any]]] = []  # how to read each, and what it held
        self._inside_object = False

    def written(self) -> str | None:
        changed = any(_differ(own, copied) for own, copied in self._tensors)
        changed = changed or any(not same_objects(read(), held) for read, held in self._holders)
        return "a value that one of its modules holds" if changed else None

    def cell(self, cell: CellType, function: FunctionType) -> CellType:
        if not is_users(function):
            return super().cell(cell, function)
        if id(cell) not in self._done:  # functions may share a cell
            new = CellType(*map(self, cell_contents(cell)))
            self._done[id(cell)] = cell, new
            self._note(partial(cell_contents, new))
        return self._done[id(cell)][1]

    def _rebind(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            self._tensors.append((value, _fp32_clone(value)))
            return self._tensors[-1][1]
        if isinstance(value, torch.Generator):
            return value.clone_state()
        if type(value) in MAPPINGS or (type(value) in COLLECTIONS and type(value) is not tuple):
            container = self.rebuilt(value)
            self._note(partial(contents, container))
            return container
        if self._inside_object or not _is_users_object(value):
            return super()._rebind(value)
        self._inside_object = True  # one level is enough for a running mean, and stops short of copying a trainer
        new = copy(value)
        vars(new).update({name: self(each) for name, each in vars(value).items()})
        self._inside_object = False
        self._note(partial(contents, vars(new)))
        return new

    def _note(self, read: Callable[[], list[Any]]) -> None:
        self._holders.append((read, read()))


class _Guard(Trace):
    """Stops a pass that reaches the user's own tensors, as through a global, before it can write to them."""

    def __init__(self, users_tensors: set[int], users_storages: set[int], own_weights: set[int]) -> None:
        super().__init__()
        self.users_tensors = users_tensors
        self.users_storages = users_storages
        self.own_weights = own_weights

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        reads_attribute = getattr(func, "__name__", "") == "__get__"
        for value in () if reads_attribute else (*args, *(kwargs or {}).values()):
            if id(value) in self.users_tensors:
                raise Unsupported("the model reaches its own modules from outside its tree, so a copy cannot run alone")
            if isinstance(value, nn.Parameter) and id(value) not in self.own_weights and value.requires_grad:
                raise Unsupported("the model computes with a trainable weight that is not among its parameters")
        if any(_storage_of(each) in self.users_storages for each in _written_by(func, args, kwargs or {})):
            raise Unsupported("the model's forward pass writes to a weight or a global tensor, which a copy shares")
        result = super().__torch_function__(func, types, args, kwargs)
        if self.matmul_dtypes[torch.bfloat16] or self.matmul_dtypes[torch.float16]:
            raise Unsupported("the model computes in 16 bits by itself")
        return result


def _written_by(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    name = getattr(func, "__name__", "")
    is_in_place = name in IN_PLACE or (name.endswith("_") and not name.endswith("__") and name != "requires_grad_")
    first = next(iter([*args, *kwargs.values()]), None) if is_in_place else None
    return [each for each in tree_leaves([first, kwargs.get("out")]) if isinstance(each, Tensor)]


def _storage_of(tensor: Tensor) -> int:
    """Its address, or 0 if it has none of its own."""
    with torch._C.DisableTorchFunction():
        has_storage = tensor.layout is torch.strided and not _wraps_tensors(tensor)
        return tensor.untyped_storage().data_ptr() if has_storage else 0


def _is_users_object(value: object) -> bool:
    """Whether this is an instance of one of the user's own classes, whose attributes are its state."""
    is_code = isinstance(value, nn.Module | type | ModuleType | FunctionType | MethodType | partial)
    if is_code or not hasattr(value, "__dict__"):
        return False
    return is_users(value) and package_of(value) not in sys.stdlib_module_names and not hasattr(value, "__del__")


def _wraps_tensors(weight: Tensor) -> bool:
    """Whether it is of a class such as DTensor or torchao's, which has no storage of its own to share."""
    return type(weight).__torch_dispatch__ is not Tensor.__torch_dispatch__


def _fp32_clone(tensor: Tensor) -> Tensor:
    narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return tensor.detach().to(torch.float32 if narrow else None, copy=True)


def _differ(own: Tensor, copied: Tensor) -> bool:
    return own.shape != copied.shape or not torch.allclose(own.to(copied), copied, rtol=0, atol=0, equal_nan=True)

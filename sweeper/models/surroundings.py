"""What a script's own model code reaches beyond its modules' attributes: globals, closures and other objects.

A CUDA graph would not see the script change it, and a pass on a copy of the model would write to it. It is found from
the names in that code, so a change to `args.step` means nothing to a model that reads only `args.temperature`.
"""

import dis
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sweeper.libraries import LIBRARIES, package_of
from sweeper.models import edits
from sweeper.models.rebinding import cell_contents
from sweeper.models.traversal import modules_of

ATOMS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)
CONTAINERS = (dict, list, set, deque)
NUMPY_GENERATORS = (np.random.Generator, np.random.RandomState)
# A module's call reads the first three. OmegaConf and UserDict keep their values under the others.
ALWAYS_READ = {"forward", "__call__", "training", "_content", "_val", "data"}
MOST_ITEMS = 4096  # of a container or an array; a larger one is data, and not a setting


@dataclass
class _Place:
    name: str
    read: Callable[[], list[Any]]
    restore: Callable[[], object]

    def __post_init__(self) -> None:
        self._held = self.read()

    def holds(self) -> bool:
        found = self.read()
        return len(found) == len(self._held) and all(map(_is_same, found, self._held))


class Surroundings:
    """The state, at one moment, of all that a model's code reaches outside its modules."""

    def __init__(self, model: nn.Module) -> None:
        modules = modules_of(model)
        names = set(ALWAYS_READ)
        search = _Search(modules, names)
        while search.found_names - names:
            names |= search.found_names
            search = _Search(modules, names)
        self._places = search.places
        self.tensors = search.tensors

    def changed(self) -> str | None:
        """The name of a value that is another now, if there is one."""
        return next((place.name for place in self._places if not place.holds()), None)

    def restore(self) -> None:
        for place in self._places:
            if not place.holds():
                place.restore()


class _Search:
    def __init__(self, modules: list[nn.Module], names: set[str]) -> None:
        """It follows only the attributes with these `names`."""
        self.places: list[_Place] = []
        self.tensors: list[Tensor] = []
        self.found_names: set[str] = set()
        self._names = names
        self._seen: dict[int, Any] = {id(module): module for module in modules}
        self._waiting: list[tuple[str, Any]] = []
        for module in modules:
            self._waiting += [(name, vars(module)[name]) for name in names & vars(module).keys()]
            self._waiting.append(("", type(module)))
        while self._waiting:
            name, value = self._waiting.pop()
            if not isinstance(value, ATOMS) and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(name, value)

    def _visit(self, name: str, value: Any) -> None:
        if isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, MethodType | BuiltinMethodType | staticmethod | classmethod):
            self._waiting += [(name, getattr(value, part, None)) for part in ("__func__", "__self__")]
        elif isinstance(value, property):
            self.found_names.update(value.fget.__code__.co_names if isinstance(value.fget, FunctionType) else ())
            self._waiting.append((name, value.fget))
        elif isinstance(value, partial):
            given = [*value.args, *value.keywords.values()] if _is_scripts(value.func) else []
            self._waiting += [(name, each) for each in (value.func, *given)]
        elif isinstance(value, (tuple, *CONTAINERS)):
            self._visit_container(name, value)
        elif isinstance(value, (Tensor, np.ndarray, torch.Generator, random.Random, *NUMPY_GENERATORS)):
            self.places += _inner_state(name, value)
            self.tensors += [value] if isinstance(value, Tensor) else []
        elif isinstance(value, ModuleType):
            if _is_scripts(value):
                self._visit_table(vars(value), self._names & vars(value).keys())
        elif package_of(value) == "sweeper":
            self._waiting.append((name, getattr(value, "__wrapped__", None)))
        else:
            table = object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}
            self.places.append(_Place(name, partial(_size, table), partial(_drop_others, table, set(table))))
            self._visit_table(table, (self._names | {"_modules"}) & table.keys())
            self._waiting.append((name, type(value)))

    def _visit_function(self, function: FunctionType) -> None:
        self._waiting.append(("", vars(function).get("__wrapped__")))
        if not _is_scripts(function):
            return
        attributes, global_names = _names_in(function.__code__)
        self.found_names |= attributes
        self._visit_table(function.__globals__, global_names)
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        self._waiting += [("a default argument", each) for each in defaults]
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            for value in cell_contents(cell):
                self.places.append(_Place(name, partial(cell_contents, cell), partial(_fill, cell, value)))
                self._waiting.append((name, value))

    def _visit_class(self, kind: type) -> None:
        for base in kind.__mro__:
            for name in self._names & vars(base).keys():
                value = vars(base)[name]
                if _is_scripts(base):
                    restore = partial(edits.put, base, (name,), value)
                    self.places.append(_Place(name, partial(_entry, vars(base), name), restore))
                if _is_scripts(base) or isinstance(value, property | FunctionType):
                    self._waiting.append((name, value))

    def _visit_table(self, table: dict[str, Any], names: set[str] | frozenset[str]) -> None:
        for name in names:
            (value,) = _entry(table, name)
            self.places.append(_Place(name, partial(_entry, table, name), partial(_put, table, name, value)))
            self._waiting.append((name, value))

    def _visit_container(self, name: str, container: Any) -> None:
        items = _items(container)
        if isinstance(container, CONTAINERS):
            held = dict.copy(container) if isinstance(container, dict) else list(container)
            self.places.append(_Place(name, partial(_items, container), partial(_refill, container, held)))
        self._waiting += [(name, each) for each in items]


def _inner_state(name: str, value: Any) -> Iterator[_Place]:
    """A graph reads a GPU's tensor anew at each replay, but takes a number on the host for a constant."""
    if isinstance(value, Tensor):
        if value.is_cpu and not value.ndim and not value.requires_grad:
            yield _Place(name, lambda: [value.item()], partial(value.data.copy_, value.clone()))
    elif isinstance(value, np.ndarray):
        if value.size <= MOST_ITEMS:
            yield _Place(name, lambda: [value.tobytes()], partial(np.copyto, value, value.copy()))
    elif isinstance(value, torch.Generator):
        yield _Place(name, lambda: [value.get_state().numpy().tobytes()], partial(value.set_state, value.get_state()))
    elif isinstance(value, np.random.Generator):
        bits = value.bit_generator
        yield _Place(name, lambda: [pickle.dumps(bits.state)], partial(setattr, bits, "state", bits.state))
    elif isinstance(value, np.random.RandomState):
        yield _Place(name, lambda: [pickle.dumps(value.get_state())], partial(value.set_state, value.get_state()))
    elif not isinstance(value, random.SystemRandom):
        yield _Place(name, lambda: [pickle.dumps(value.getstate())], partial(value.setstate, value.getstate()))


def _is_scripts(code: Any) -> bool:
    """Whether a function, a class or a Python module is outside the installed packages, whose caches come and go."""
    package = code.__name__.partition(".")[0] if isinstance(code, ModuleType) else package_of(code)
    if package in LIBRARIES or package in sys.stdlib_module_names - {"__main__"}:
        return False
    return not _is_installed(package)


@cache
def _is_installed(package: str) -> bool:
    path = str(getattr(sys.modules.get(package), "__file__", ""))
    return package != "__main__" and ("site-packages" in path or "dist-packages" in path)


@cache
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The names of the attributes and of the globals that this code, or a function inside it, may read or write."""
    global_names = {each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")}
    attributes = {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            attributes |= _names_in(inner)[0]
            global_names |= _names_in(inner)[1]
    return frozenset(attributes), frozenset(global_names)


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) and isinstance(first, ATOMS) and first == second)


def _entry(table: Any, name: str) -> list[Any]:
    return [table.get(name, edits.Missing.value)]


def _put(table: dict[str, Any], name: str, value: Any) -> None:
    table[name] = value
    if value is edits.Missing.value:
        del table[name]


def _size(table: dict[str, Any]) -> list[int]:
    return [len(table)]


def _drop_others(table: dict[str, Any], names: set[str]) -> None:
    for name in table.keys() - names:
        del table[name]


def _fill(cell: CellType, value: Any) -> None:
    cell.cell_contents = value


def _items(container: Any) -> list[Any]:
    if len(container) > MOST_ITEMS:
        return [len(container)]
    return [*container, *dict.values(container)] if isinstance(container, dict) else list(container)


def _refill(container: Any, items: Any) -> None:
    container.clear()
    if isinstance(container, dict | set):
        container.update(items)
    else:
        container.extend(items)

"""What a model's code reaches beyond its modules' attributes: globals, closures and other objects.

A CUDA graph would not see the script change it, and a pass on a copy of the model would write to it. It is found from
the names in that code, so a change to `args.step` means nothing to a model that reads only `args.temperature`.
All code is followed but that of torch, transformers and the like.
"""

import dis
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sweeper.libraries import HUB_KERNELS, LIBRARIES, module_of, package_of
from sweeper.models import edits
from sweeper.models.rebinding import cell_contents
from sweeper.models.traversal import modules_of

ATOMS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)
CONTAINERS = (dict, list, set, deque)
NUMPY_GENERATORS = (np.random.Generator, np.random.RandomState)
# A module's call reads the first three. OmegaConf and UserDict keep their values under the others.
ALWAYS_READ = {"forward", "__call__", "training", "_content", "_val", "data"}
KNOWN = LIBRARIES | {"numpy"} | sys.stdlib_module_names - {"__main__"}  # their globals are no setting of a model
MOST_OF_PACKAGES = 512  # functions, classes and Python modules; one helper may lead into all of sympy
MOST_ITEMS = 4096  # of a container or an array; a larger one is data, and not a setting


@dataclass
class _Place:
    name: str
    read: Callable[[], list[Any]]
    restore: Callable[[], object]
    is_generator: bool = False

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
        self._own_places = search.own_places
        self.tensors = search.own_tensors

    def changed(self) -> str | None:
        """The name of a value that is another now, if there is one."""
        return _first_changed(self._places)

    def written(self) -> str | None:
        """The same, less an installed package's globals, closures and class attributes. It keeps its caches there."""
        return _first_changed(self._own_places)

    def restore(self) -> None:
        """Put back what is `written`."""
        for place in self._own_places:
            if not place.holds():
                place.restore()


def _first_changed(places: list[_Place]) -> str | None:
    return next((place.name for place in places if not place.holds()), None)


class _Search:
    def __init__(self, modules: list[nn.Module], names: set[str]) -> None:
        """It follows only the attributes with these `names`."""
        self.places: list[_Place] = []
        self.tensors: list[Tensor] = []
        self.found_names: set[str] = set()
        self._names = names
        self._seen: dict[int, Any] = {id(module): module for module in modules}
        self._waiting: list[tuple[str, Any]] = []
        self._of_packages: list[Callable[[], None]] = []  # visits to what an installed package's code holds
        for module in modules:
            self._waiting += [(name, vars(module)[name]) for name in sorted(names & vars(module).keys())]
            self._waiting.append(("", type(module)))
        self._visit_waiting()
        self.own_places = list(self.places)
        self.own_tensors = list(self.tensors)
        for visit in islice(self._of_packages, MOST_OF_PACKAGES):  # which grows, so the nearest come first
            visit()
            self._visit_waiting()
        self.own_places += [place for place in self.places[len(self.own_places) :] if place.is_generator]

    def _visit_state_of(self, code: Any, visit: Callable[[], None]) -> None:
        """Visit what a function, a class or a Python module holds: now, after all else, or never."""
        if _is_known(code):
            return
        if _is_installed(_module_of(code).partition(".")[0]):
            self._of_packages.append(visit)
        else:
            visit()

    def _visit_waiting(self) -> None:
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
            given = [] if _is_known(value.func) else [*value.args, *value.keywords.values()]
            self._waiting += [(name, each) for each in (value.func, *given)]
        elif isinstance(value, (tuple, *CONTAINERS)):
            self._visit_container(name, value)
        elif isinstance(value, (Tensor, np.ndarray, torch.Generator, random.Random, *NUMPY_GENERATORS)):
            self.places += _inner_state(name, value)
            self.tensors += [value] if isinstance(value, Tensor) else []
        elif isinstance(value, ModuleType):
            self._visit_state_of(value, partial(self._visit_table, vars(value), self._names & vars(value).keys()))
        elif package_of(value) == "sweeper":
            self._waiting.append((name, getattr(value, "__wrapped__", None)))
        else:
            table = object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}
            self.places.append(_Place(name, partial(_size, table), partial(_drop_others, table, set(table))))
            self._visit_table(table, (self._names | {"_modules"}) & table.keys())
            self._waiting.append((name, type(value)))

    def _visit_function(self, function: FunctionType) -> None:
        self._waiting.append(("", vars(function).get("__wrapped__")))
        self._visit_state_of(function, partial(self._visit_scope, function))

    def _visit_scope(self, function: FunctionType) -> None:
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
            attributes = {name: vars(base)[name] for name in sorted(self._names & vars(base).keys())}
            self._waiting += [item for item in attributes.items() if isinstance(item[1], property | FunctionType)]
            if attributes:
                self._visit_state_of(base, partial(self._visit_attributes, base, attributes))

    def _visit_attributes(self, kind: type, attributes: dict[str, Any]) -> None:
        for name, value in attributes.items():
            restore = partial(edits.put, kind, (name,), value)
            self.places.append(_Place(name, partial(_entry, vars(kind), name), restore))
            self._waiting.append((name, value))

    def _visit_table(self, table: dict[str, Any], names: set[str] | frozenset[str]) -> None:
        for name in sorted(names):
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
    elif not isinstance(value, random.SystemRandom):
        read, write = _state_of_generator(value)
        yield _Place(name, lambda: [_as_bytes(read())], partial(write, read()), is_generator=True)


def _state_of_generator(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    """The functions that read it and write it."""
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return partial(getattr, bits, "state"), partial(setattr, bits, "state")
    if isinstance(generator, random.Random):
        return generator.getstate, generator.setstate
    return generator.get_state, generator.set_state


def _as_bytes(state: Any) -> bytes:
    return state.numpy().tobytes() if isinstance(state, Tensor) else pickle.dumps(state)


def _module_of(code: Any) -> str:
    return code.__name__ if isinstance(code, ModuleType) else module_of(code)


def _is_known(code: Any) -> bool:
    module = _module_of(code)
    return module.partition(".")[0] in KNOWN or module.startswith(HUB_KERNELS)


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

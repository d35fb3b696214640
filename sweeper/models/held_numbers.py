"""Finding the numbers that code holds in attributes, closures, arguments and globals, and how to replace each."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from operator import setitem
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from torch import nn

# Their own constants are left alone.
LIBRARIES = {"torch", "numpy", "transformers", "peft", "accelerate", *sys.stdlib_module_names}


class Held(NamedTuple):
    name: str  # the same for its like in every layer
    value: Any
    put: Callable[[Any], object]


def held_floats(roots: Iterable[Any]) -> Iterator[Held]:
    """Every float that these objects hold, directly or through functions, containers and other objects."""
    seen: dict[int, Any] = {}
    left = [(type(root).__name__, root) for root in roots]
    while left:
        name, owner = left.pop()
        if id(owner) not in seen:
            seen[id(owner)] = owner
            for held in list(_contents(name, owner)):
                if isinstance(held.value, float):
                    yield held
                elif not isinstance(held.value, ModuleType):
                    left.append((held.name, held.value))


def _contents(name: str, owner: Any) -> Iterator[Held]:
    if isinstance(owner, FunctionType):
        yield from _in_function(owner) if not _is_librarys(owner.__globals__.get("__name__")) else _in_closure(owner)
    elif isinstance(owner, MethodType):
        yield from (Held(name, part, _unchangeable) for part in (owner.__func__, owner.__self__))
    elif isinstance(owner, partial):
        yield from (Held(name, part, _unchangeable) for part in (owner.func, owner.keywords))
        yield from (Held(f"{name}[{i}]", value, partial(_set_argument, owner, i)) for i, value in enumerate(owner.args))
    elif isinstance(owner, dict):
        entries = dict.items(owner)  # a lazy mapping's own method would import all that it names
        yield from (Held(f"{name}[{key!r}]", value, partial(setitem, owner, key)) for key, value in entries)
    elif isinstance(owner, list):
        yield from (Held(f"{name}[{i}]", value, partial(setitem, owner, i)) for i, value in enumerate(owner))
    elif isinstance(owner, tuple):
        yield from (Held(name, value, _unchangeable) for value in owner if not isinstance(value, float))
    elif isinstance(owner, type | ModuleType):
        own = not _is_librarys(owner.__module__ if isinstance(owner, type) else owner.__name__)
        # A patch may have put its functions into a library's, or into a registry that a class keeps.
        callables = (FunctionType, partial, dict) if isinstance(owner, type) else (FunctionType, partial)
        for key, value in vars(owner).items():
            if key != "__builtins__" and (own or issubclass(type(value), callables)):
                yield Held(f"{owner.__name__}.{key}", value, partial(setattr, owner, key))
    elif isinstance(owner, nn.Module | SimpleNamespace) or not _is_librarys(type(owner).__module__):
        table = getattr(owner, "__dict__", {})
        kind = type(owner)
        yield from (Held(f"{kind.__name__}.{key}", value, partial(setitem, table, key)) for key, value in table.items())
        yield from (Held(name, base, _unchangeable) for base in kind.__mro__)


def _in_closure(function: FunctionType) -> Iterator[Held]:
    for key, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the cell is empty
            yield Held(f"{key} of {function.__qualname__}", cell.cell_contents, partial(setattr, cell, "cell_contents"))


def _in_function(function: FunctionType) -> Iterator[Held]:
    name = function.__qualname__
    scope = function.__globals__
    yield from _in_closure(function)
    yield Held(name, function.__kwdefaults__, _unchangeable)
    for index, value in enumerate(function.__defaults__ or ()):
        yield Held(f"default {index} of {name}", value, partial(_set_default, function, index))
    for key in filter(scope.__contains__, function.__code__.co_names):
        yield Held(f"{function.__module__}.{key}", scope[key], partial(setitem, scope, key))


def _is_librarys(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in LIBRARIES


def _set_default(function: Any, index: int, value: Any) -> None:
    function.__defaults__ = (*function.__defaults__[:index], value, *function.__defaults__[index + 1 :])


def _set_argument(call: Any, index: int, value: Any) -> None:
    call.__setstate__((call.func, (*call.args[:index], value, *call.args[index + 1 :]), call.keywords, vars(call)))


def _unchangeable(_: object) -> None:
    raise TypeError("only what it holds can be replaced")

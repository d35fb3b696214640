"""Copies of functions with other globals or closures, which keep a change to one model from reaching any other."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from functools import cache, partial, update_wrapper
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

ACCELERATE_FORWARD = "_old_forward"  # what a module's forward calls once device_map has put its hook in that place


def override_globals(model: nn.Module, source: ModuleType, replacements: Mapping[str, Any]) -> None:
    """Make this model's methods see `replacements` in place of those globals of `source`, its modelling file.

    transformers calls RoPE and linear attention as module-level functions, so setting them would change every model.
    """
    # Without __name__, or torch.compile would look the globals up in the real module.
    namespace = {name: value for name, value in vars(source).items() if name != "__name__"}
    affected = set(replacements)

    def reads_affected(value: Any) -> bool:
        return any(f.__globals__ is vars(source) and affected & set(f.__code__.co_names) for f in _nested(value))

    @cache
    def rebind(function: FunctionType) -> FunctionType:
        scope = namespace if function.__globals__ is vars(source) else function.__globals__
        return _copy(function, lambda value: rebind(value) if reads_affected(value) else value, scope)

    functions = {name: as_function(value) for name, value in namespace.items()}
    while helpers := {name for name, value in functions.items() if name not in affected and reads_affected(value)}:
        affected |= helpers
    namespace |= {name: rebind(functions[name]) for name in affected - replacements.keys()} | dict(replacements)
    methods = {kind: inspect.getmembers_static(kind, reads_affected) for kind in set(map(type, model.modules()))}
    for module in model.modules():
        for name, method in methods[type(module)]:
            beneath_hook = name == "forward" and ACCELERATE_FORWARD in vars(module)
            vars(module)[ACCELERATE_FORWARD if beneath_hook else name] = MethodType(rebind(method), module)


def as_function(value: Any) -> Any:
    """The function behind a global of a modelling file. The `kernels` package, if installed, wraps some in modules."""
    if isinstance(value, nn.Module):
        return inspect.getclosurevars(type(value).forward).nonlocals.get("func", value)
    return value


class Copyable:
    """Wraps a function so that `deepcopy` also copies the modules that it closes over.

    `deepcopy` shares plain functions, so a copy of a patched model would compute with the original's weights.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        update_wrapper(self, function, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Copyable":
        def copy(value: Any) -> Any:
            if isinstance(value, FunctionType) and id(value) not in memo:
                memo[id(value)] = value  # it may refer to itself
                memo[id(value)] = _copy(value, copy, value.__globals__)
            if isinstance(value, MethodType):
                return MethodType(copy(value.__func__), deepcopy(value.__self__, memo))
            if isinstance(value, partial):
                return partial(copy(value.func), *map(copy, value.args), **deepcopy(value.keywords, memo))
            copied = (nn.Module, Tensor, FunctionType, Copyable, dict, list, tuple)
            return deepcopy(value, memo) if isinstance(value, copied) else value

        return Copyable(copy(self.function))


def captures_state(value: Any) -> bool:
    """Whether this is a callable with a closure or default arguments, either of which can hold a module."""
    function = value.func if isinstance(value, partial) else getattr(value, "__func__", value)
    return any(getattr(function, name, None) for name in ("__closure__", "__defaults__", "__kwdefaults__"))


def _copy(function: FunctionType, convert: Callable[[Any], Any], scope: dict[str, Any]) -> FunctionType:
    """The function in another global scope, with `convert` applied to its closure and its default arguments."""
    cells = tuple(CellType(*map(convert, cell_contents(cell))) for cell in function.__closure__ or ())
    defaults = tuple(map(convert, function.__defaults__ or ()))
    # With a code object of its own, since that is where torch.compile caches its graphs.
    copy = FunctionType(function.__code__.replace(), scope, function.__name__, defaults, cells)
    copy.__kwdefaults__ = {name: convert(value) for name, value in (function.__kwdefaults__ or {}).items()}
    update_wrapper(copy, function)
    return copy


def _nested(value: Any, outer: tuple[Any, ...] = ()) -> Iterator[FunctionType]:
    """A function, and the functions that it decorates."""
    if isinstance(value, FunctionType) and value not in outer:
        yield value
        for cell in value.__closure__ or ():
            for content in cell_contents(cell):
                yield from _nested(content, (*outer, value))


def cell_contents(cell: CellType) -> list[Any]:
    with suppress(ValueError):  # it is empty
        return [cell.cell_contents]
    return []

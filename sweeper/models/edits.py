"""Recording the changes that a piece of code makes to a model, so that they can be reverted."""

import sys
from collections.abc import Iterable, Mapping
from enum import Enum
from operator import is_
from types import ModuleType
from typing import Any, NamedTuple, Self

Place = tuple[Any, ...]  # an attribute's name; or that, and a key of the dict that it holds
Missing = Enum("Missing", "value")
NO_ENTRIES: dict[Any, Any] = {}


class Edit(NamedTuple):
    owner: Any
    place: Place
    before: Any
    after: Any


class Edits(list[Edit]):
    """A context manager that fills itself with what its block changed in `owners`.

    It sees their classes, their attributes, and the entries of dict attributes: a module's children, weights and hooks.
    """

    def __init__(self, owners: Iterable[Any] = ()) -> None:
        self._states = list(map(_state, owners))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        missing = Missing.value
        for owner, kind, before, tables in vars(self).pop("_states"):
            if type(owner) is not kind:
                self.append(Edit(owner, ("__class__",), kind, type(owner)))
            after = vars(owner)
            for name, was, now in differences(before, after):
                if not (was is missing and isinstance(now, ModuleType)):  # which is only an import
                    self.append(Edit(owner, (name,), was, now))
            for name, entries in tables.items():
                if (entries or before[name]) and after.get(name) is before[name]:
                    for key, was, now in differences(entries, _entries(before[name])):
                        if not (was is missing and isinstance(now, ModuleType)):
                            self.append(Edit(owner, (name, key), was, now))

    def revert(self) -> None:
        for edit in self:
            put(edit.owner, edit.place, edit.before)

    def redo(self) -> None:
        for edit in self:
            put(edit.owner, edit.place, edit.after)


def put(owner: Any, place: Place, value: Any) -> None:
    """Write to one place, or clear it if `value` is missing. It bypasses nn.Module's registration of attributes."""
    name, *key = place
    if key or not (isinstance(owner, type) or name == "__class__"):
        table = vars(owner)[name] if key else vars(owner)
        table[place[-1]] = value
        if value is Missing.value:
            del table[place[-1]]
    elif value is not Missing.value:
        setattr(owner, name, value)
    elif name in vars(owner):
        delattr(owner, name)


def own_objects(model: Any) -> list[Any]:
    """The objects that belong to this model alone: its modules and their configs."""
    modules = list(model.modules())
    configs = (vars(module).get("config") for module in modules)
    return [*modules, *{id(config): config for config in configs if hasattr(config, "__dict__")}.values()]


def shared_objects(model: Any) -> list[Any]:
    """The objects that it shares with the process's other models: its classes, their Python modules, and registries."""
    classes = {base for module in model.modules() for base in type(module).__mro__[:-1]}
    names = {"torch", "torch.nn.functional", *(kind.__module__ for kind in classes)}
    registry = getattr(sys.modules.get("transformers.modeling_utils"), "AttentionInterface", None)
    return list(filter(None, [*classes, *map(sys.modules.get, names), registry]))


def _state(owner: Any) -> tuple[Any, type, dict[str, Any], dict[str, dict[Any, Any]]]:
    """The owner, its class, its attributes, and the entries of those that are dicts."""
    attributes = dict(vars(owner))
    tables = {
        name: _entries(value) if value else NO_ENTRIES
        for name, value in attributes.items()
        if isinstance(value, dict) and name[:2] != "__"
    }
    return owner, type(owner), attributes, tables


def _entries(table: dict[Any, Any]) -> dict[Any, Any]:
    """What a dict really holds. A subclass may compute its values, as transformers' table of activations does."""
    return dict(dict.items(table))


def differences(before: Mapping[Any, Any], after: Mapping[Any, Any]) -> list[tuple[Any, Any, Any]]:
    """Each key that holds another object now, with both. Most tables are unchanged, which the first line shows fast."""
    if len(before) == len(after) and all(map(is_, before.values(), after.values())) and all(map(is_, before, after)):
        return []
    missing = Missing.value
    pairs = ((key, before.get(key, missing), after.get(key, missing)) for key in {**before, **after})
    return [(key, was, now) for key, was, now in pairs if was is not now]

"""Recording the changes that a piece of code makes to a model, so that they can be reverted."""

import sys
from collections.abc import Iterable
from enum import Enum
from types import ModuleType
from typing import Any, NamedTuple, Self

Place = tuple[Any, ...]  # an attribute's name; or that, and a key of the dict that it holds
Missing = Enum("Missing", "value")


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
        self._states = [(owner, _state(owner)) for owner in owners]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for owner, before in vars(self).pop("_states"):
            after = _state(owner)
            for place in before | after:
                was, now = before.get(place, Missing.value), after.get(place, Missing.value)
                in_new_dict = len(place) > 1 and before.get(place[:1]) is not after.get(place[:1])
                imported = was is Missing.value and isinstance(now, ModuleType)
                if was is not now and not in_new_dict and not imported:
                    self.append(Edit(owner, place, was, now))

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


def _state(owner: Any) -> dict[Place, Any]:
    state: dict[Place, Any] = {("__class__",): type(owner)}
    for name, value in vars(owner).items():
        state[name,] = value
        if isinstance(value, dict) and value and not name.startswith("__"):
            state.update(((name, key), item) for key, item in value.items())
    return state

"""Options that the user defines: a group of their own, or the knobs of their own task."""

import json
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, Self

import msgspec

from sweeper.config import Lengths
from sweeper.errors import BadInput, Unsupported, unknown
from sweeper.options.base import TRAINERS, Change, Context, Depth, Destination, Export, Option, Target
from sweeper.user_code import resolve


@dataclass
class Plugin(Option):
    """A proxy for the user's subclass of `Option`, which `values["_target_"]` names.

    The driver may run no code that a folder names. So a worker asks the real option once, before any cell runs, and
    its answers are kept here.
    """

    values: dict[str, Any]
    twin_values: dict[str, Any] = field(default_factory=dict)
    exports: dict[str, Export] = field(default_factory=dict)  # by trainer
    depth: Depth = Depth.model

    @property
    def key(self) -> str:
        return json.dumps(self.values, sort_keys=True)

    @property
    def config(self) -> dict[str, Any]:
        return self.values

    @property
    def user_code(self) -> list[str]:
        return [self.values["_target_"]]

    def load(self) -> Option:
        name = self.user_code[0]
        values = {key: value for key, value in self.values.items() if key != "_target_"}
        kind = resolve(name)
        if not (isinstance(kind, type) and issubclass(kind, Option) and is_dataclass(kind)):
            raise BadInput(f"'{name}' is not a dataclass that subclasses sweeper.Option.")
        keys = [each.name for each in fields(kind)]
        extra = values.keys() - keys
        if extra:
            raise unknown(f"key of {name}:", min(extra), keys)
        try:
            return msgspec.convert(values, kind)
        except msgspec.ValidationError as error:
            raise BadInput(f"Bad config for {name}: {error}.") from error

    def with_answers(self, context: Context, lengths: Lengths) -> Self:
        """Ask the real option all that the driver will need to know."""
        real = self.load().resolve(context)
        destinations = (Destination(name, context.setup, context.workload, lengths) for name in TRAINERS)
        exports = {to.trainer: real.full_export(to) for to in destinations}
        values, twin_values = (self.values | msgspec.to_builtins(each) for each in (real, real.twin()))
        return type(self)(values, twin_values, exports, real.depth)

    def resolve(self, context: Context) -> Self:
        return context.plugins.get(self.key, self)

    def require_support(self, context: Context) -> None:
        if context.in_cell:
            self.load().require_support(context)

    def twin(self) -> Self:
        return replace(self, values=self.twin_values)

    def full_export(self, to: Destination) -> Export:
        return self.exports[to.trainer]

    def before_import(self) -> None:
        self.load().before_import()

    def install(self, target: Target, change: Change) -> None:
        real = self.load()
        if real.active:
            real.install(target, change)
            if not change.proofs and change.prove_step is list:
                raise Unsupported(f"{self.user_code[0]} gave no proof that it acted: add to change.proofs")


@dataclass
class Knobs(Option):
    """Keywords of the user's task. They are passed to its constructor, so nothing is left to install."""

    active = False

    value: dict[str, Any]

    def replacing(self, previous: Self) -> Self:
        """A move sets only the knobs that it names, at any depth."""

        def merged(old: Any, new: Any) -> Any:
            both_nested = isinstance(old, dict) and isinstance(new, dict)
            return old | {key: merged(old.get(key), value) for key, value in new.items()} if both_nested else new

        return replace(self, value=merged(previous.value, self.value))

    def require_support(self, context: Context) -> None:
        if self.value and not context.workload.own_task:
            raise Unsupported("knobs are keywords of a task of your own, and task._target_ names none")

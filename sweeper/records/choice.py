"""A setup together with its spelling on the command line, and the prepared workload that resolves it."""

import json
import re
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Self

from sweeper.config import Lengths, Machine, ModelFacts, Positive, Workload
from sweeper.guard import GuardKind
from sweeper.options.base import Context, Option
from sweeper.options.named import default_names, named
from sweeper.options.plugin import Plugin
from sweeper.options.setup import SETUP_GROUPS, SETUP_KEYS, Setup
from sweeper.options.trainer import TrainerKind
from sweeper.records.script import Script

UNNAMED = set(SETUP_KEYS) - set(SETUP_GROUPS)  # keys that take a value, not an option's name


def group_of(override: str) -> str:
    """`kernels`, for kernels=liger and +kernels.patch=fn alike."""
    return re.split(r"[.=]", override.lstrip("+~"))[0]


@dataclass
class Prepared:
    """A workload whose model is fetched, whose data is tokenised, and whose defaults are filled in."""

    id: str  # changes with anything that makes an earlier result stale
    workload: Workload
    model: ModelFacts
    machine: Machine
    examples: str  # their fingerprint
    lengths: Lengths
    notes: list[str]
    preview: list[str] = field(default_factory=list)  # of the data, for a dry run
    plugins: dict[str, Plugin] = field(default_factory=dict)  # the user's options with their answers, by `key`
    script: Script | None = None  # if the workload is a user's command
    began: datetime | None = None  # the time that its chat templates print; older folders lack it
    guard: GuardKind = GuardKind.overlay  # the weakest that the user has been told of
    likely: "Move | None" = None  # for a command: to the setup that is predicted to win
    prefix_gain: float = 1  # a step's tokens, over those that shared prefixes would compute
    has_dropout: bool = False
    padded_step: int | None = None  # the most tokens that a step has as one padded batch

    @property
    def replayed(self) -> str | None:
        """What the other cells take from the reference, which therefore runs first."""
        if self.script and self.script.replays:
            return "log-probabilities"
        return "routing" if self.model.experts else None

    def context(self, setup: Setup, in_cell: bool = False, is_twin: bool = False) -> Context:
        facts = self.workload, self.model, self.machine, self.plugins
        return Context(setup, *facts, in_cell, is_twin, self.lengths.longest)


@dataclass
class Condition:
    equivalent: str  # the name of an earlier setup
    peak_under_gb: Positive | None = None


@dataclass
class Choice:
    """A setup, and the overrides that select it. Change it through its methods, which keep the two in step."""

    setup: Setup
    overrides: list[str]  # group=option for each group, then any single keys, such as kernels.patch=...
    name: str | None = None
    when: Condition | None = None
    point: int = 0  # of the grid: a condition speaks of the named setup at the same point

    @classmethod
    def plain(cls) -> Self:
        """Each group's default."""
        return cls(Setup(), []).with_named(*(f"{group}={name}" for group, name in default_names().items()))

    def with_named(self, *overrides: str) -> Self:
        """A copy with these built-in options, such as fusion=triton."""
        choice = self
        for group, _, name in (override.partition("=") for override in overrides):
            singles = [word for word in choice._single_keys() if group_of(word) != group]
            setup = choice.setup.with_option(group, named(group, name))
            choice = choice._spelt_as(setup, choice.options | {group: name}, singles)
        return choice

    @property
    def options(self) -> dict[str, str]:
        """The name of each group's option."""
        pairs = (override.partition("=") for override in self.overrides)
        return {key: name for key, _, name in pairs if key.isidentifier() and key not in UNNAMED}

    @property
    def is_script(self) -> bool:
        """Whether it runs a user's trainer without the mixin, as a command's baseline, reference and yardstick do."""
        return self.setup.trainer.kind is TrainerKind.script

    def with_option(self, group: str, new: Option) -> Self:
        """A copy with this option in its group. The name that the user typed stays for as long as it is true."""
        old = self.setup.options[group].config
        names = self.options
        keys = {key: value for key, value in new.config.items() if value != old.get(key, value)}
        dropped = tuple(f"{group}.{key}=" for key in keys)
        if new.name and (names.get(group, "auto") == "auto" or any(old[key] is not None for key in keys)):
            names[group], dropped, old = new.name, (f"{group}.",), type(new)().config
            keys = {key: value for key, value in new.config.items() if value != old[key]}
        singles = [word for word in self._single_keys() if not word.lstrip("+").startswith(dropped)]
        keys = {key: value for key, value in keys.items() if key != new.named_by and (value or old[key])}
        singles += [f"{group}.{key}={_spelt(value)}" for key, value in keys.items()]
        return self._spelt_as(self.setup.with_option(group, new), names, singles)

    def as_setup(self, setup: Setup) -> Self:
        """A copy that has this setup, which differs from its own in some options."""
        choice = self
        for group in SETUP_GROUPS:
            if setup.options[group] != self.setup.options[group]:
                choice = choice.with_option(group, setup.options[group])
        return choice

    def moved(self, move: "Move") -> Self:
        """A copy that takes the move's groups from the move."""
        other = move.choice
        groups = move.groups
        setup = self.setup
        old = self.setup.options
        new = other.setup.options
        for group in groups:
            setup = setup.with_option(group, new.get(group))
        names = self.options | {group: name for group, name in other.options.items() if group in groups}
        # A move replaces a group's keys together, but knobs one by one.
        kept = [word for word in self._single_keys() if group_of(word) not in set(groups) - {"knobs"}]
        singles = {word.lstrip("+").partition("=")[0]: word for word in kept + other._single_keys()}
        choice = self._spelt_as(setup, names, list(singles.values()))
        for group in (group for group in groups if group in old and group in new):
            option = new[group].replacing(old[group])
            if group in UNNAMED:  # already spelt in full
                choice = replace(choice, setup=choice.setup.with_option(group, option))
            else:
                choice = choice.with_option(group, option)
        return choice

    def resolved(self, prepared: Prepared) -> Self:
        """A copy with all that it leaves to the model and the device filled in.

        The overrides give token counts unshrunk.
        """
        choice = self
        if prepared.script and not self.setup.precision.dtype:  # a script's precision is lowered only when asked
            choice = choice.with_option("precision", replace(prepared.script.precision, **self.setup.precision.changed))
        for group, option in choice.setup.options.items():
            choice = choice.with_option(group, option.resolve(prepared.context(choice.setup)))
        setup = choice.setup
        for group, option in setup.options.items():
            setup = setup.with_option(group, option.shrunk(prepared.workload.shrink))
        return replace(choice, setup=setup)

    def twin(self) -> "Choice":
        choice = Choice(self.setup, self.overrides)
        for group, option in self.setup.options.items():
            choice = choice.with_option(group, option.twin())
        return choice

    def _single_keys(self) -> list[str]:
        names = self.options
        return [word for word in self.overrides if word.partition("=")[0] not in names]

    def _spelt_as(self, setup: Setup, names: dict[str, str], singles: list[str]) -> Self:
        return replace(self, setup=setup, overrides=[f"{group}={name}" for group, name in names.items()] + singles)


@dataclass
class Move:
    """A change to some groups of a setup. `choice` holds the options that they take."""

    groups: list[str]
    choice: Choice


def _spelt(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":")).replace('"', "'")

"""Reading overrides as the axes of a grid."""

import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob
from hydra.core.override_parser.types import Override as Parsed
from hydra.errors import HydraException

from sweeper.config import WORKLOAD_KEYS
from sweeper.errors import BadInput, unknown
from sweeper.options.setup import SETUP_KEYS
from sweeper.plan.composer import quote
from sweeper.plan.presets import OFF, Presets
from sweeper.records import group_of

LONGEST_AXIS = 100_000  # only so that an endless range is not counted to its end
AS_TYPED = {"True": "true", "False": "false", "None": "null"}  # Hydra gives a sweep's values back in Python's words


@dataclass(frozen=True)
class Override:
    """One value of one key."""

    key: str
    value: str
    prefix: str = ""  # Hydra's +, ++ or ~
    expansion: tuple[str, ...] | None = None  # what Hydra is told, where that is not what the user typed
    of_plugin: bool = False

    def __str__(self) -> str:
        return f"~{self.key}" if self.prefix == "~" else f"{self.prefix}{self.key}={self.value}"

    @property
    def for_hydra(self) -> tuple[str, ...]:
        return (str(self),) if self.expansion is None else self.expansion

    @property
    def scope(self) -> Literal["setup", "workload", "sweep"]:
        root = group_of(self.key)
        return "setup" if root in SETUP_KEYS or self.of_plugin else "workload" if root in WORKLOAD_KEYS else "sweep"


def axes(arguments: list[str], presets: Presets) -> dict[str, list[Override]]:
    """The values of each key. As in Hydra, a key's last mention is the one that counts."""
    found = {}
    for argument in arguments:
        override = _parse(argument)
        key = override.key_or_group
        prefix = override.get_key_element().removesuffix(key)
        if override.package is not None or (prefix == "~" and key in presets.groups):
            raise BadInput(f"'{argument}': a group cannot be moved or removed, only set to an option.")
        if key in presets.groups:
            prefix = "+" if key == "experiment" else ""
            found[key] = [_option(key, value, prefix, presets) for value in _values(override, presets)]
        else:
            found[key] = [_key(key, value, prefix, presets) for value in _values(override, presets)]
        if not found[key]:
            raise BadInput(f"'{argument}' matches nothing.")
        if len(found[key]) > 1 and found[key][0].scope == "sweep":
            raise BadInput(f"'{argument}': {key} holds for a whole sweep, so it takes one value.")
    return found


def _parse(argument: str) -> Parsed:
    key, _, value = argument.partition("=")
    # A file's name may hold characters that mean something to Hydra.
    if (key in ("model", "data", "model.path", "data.path") and value and Path(value).exists()) or (
        key == "hydra.sweep.dir" and not re.search(r"^['\"]|\$\{", value)
    ):
        argument = f"{key}={quote(value)}"
    try:
        return OverridesParser.create().parse_overrides([argument])[0]
    except HydraException as error:
        raise BadInput(
            f"'{argument}' is not an override: {str(error).splitlines()[0]}\n"
            "Write KEY=VALUE or KEY=A,B, and put a value with unusual characters in quotes: \"KEY='VALUE'\"."
        ) from error


def _values(override: Parsed, presets: Presets) -> list[str]:
    key = override.key_or_group
    glob = override.value()
    if isinstance(glob, Glob):
        if key not in presets.groups:
            raise BadInput(f"'{override.input_line}': glob() matches a group's options, and {key} is no group.")
        return glob.filter(presets.standalone(key))
    if not override.is_sweep_override():
        return [override.get_value_element_as_str()]
    if not override.is_discrete_sweep():
        raise BadInput(f"'{override.input_line}' has no end of values. List them, or use range().")
    return list(dict.fromkeys(islice(override.sweep_string_iterator(), LONGEST_AXIS)))


def _key(key: str, value: str, prefix: str, presets: Presets) -> Override:
    """The schema has no place for a plugin's group, so its keys are added under `plugins`."""
    value = AS_TYPED.get(value, value)
    if group_of(key) in presets.plugins:
        return Override(key, value, expansion=(f"++plugins.{key}={value}",), of_plugin=True)
    return Override(key, value, "++" if key.removeprefix("baseline.") in presets.plugins else prefix)


def _option(group: str, value: str, prefix: str, presets: Presets) -> Override:
    bare = value.strip("'\"")
    if bare in presets.groups[group] and group in presets.plugins:
        expansion = () if bare == OFF else (f"+{group}@plugins.{group}={bare}",)
        return Override(group, bare, expansion=expansion, of_plugin=True)
    if bare in presets.groups[group]:
        return Override(group, bare, prefix)
    if group == "model" and bare:
        return Override(group, value, expansion=("model=pretrained", f"model.path={value}"))
    if group == "data" and (re.search(r"[./:*]", bare) or (bare and Path(bare).exists())):
        return Override(group, value, expansion=("data=file", f"data.path={value}"))
    if group == "budget" and (number := re.fullmatch(r"(\d+)([kK]?)", bare)):
        tokens = int(number[1]) * (1024 if number[2] else 1)
        return Override(group, bare, expansion=("budget=auto", f"budget.tokens={tokens}"))
    raise unknown(f"{group} option", bare, presets.choices(group))

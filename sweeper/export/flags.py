"""The winner as flags of the user's own training script."""

import shlex
from dataclasses import replace
from typing import Any

from sweeper.config.settings import Flag
from sweeper.errors import unknown
from sweeper.records import files
from sweeper.records.config.setup import SETUP_KEYS, Setup


def validate(mapping: dict[str, Flag]) -> None:
    keys = files.flatten(Setup())
    for name, flag in mapping.items():
        if flag.key and flag.key not in keys and not flag.key.startswith("knobs."):
            raise unknown(f"key of the flag {name}:", flag.key, keys)
        if flag.when and ("=" not in flag.when or flag.when.partition("=")[0] not in (*SETUP_KEYS, *keys)):
            raise unknown(f"condition of the flag {name}:", flag.when, [f"{key}=..." for key in SETUP_KEYS])


def for_script(mapping: dict[str, Flag], setup: Setup, overrides: list[str]) -> str:
    values = files.flatten(replace(setup, checkpointing=replace(setup.checkpointing, threshold=setup.threshold_tokens)))
    words = []
    for name, flag in mapping.items():
        value: Any = values.get(flag.key) if flag.key else True
        if _holds(flag.when, overrides) and value not in (flag.default, None, []) and value is not False:
            words.append(name if name.startswith("-") else f"--{name}")
            words += [] if isinstance(value, bool | list) else [str(value)]
    return shlex.join(words)


def _holds(condition: str | None, overrides: list[str]) -> bool:
    """As in a grid, a comma lists alternatives."""
    key, _, options = (condition or "").partition("=")
    return not condition or any(f"{key}={option}" in overrides for option in options.split(","))

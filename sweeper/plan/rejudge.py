"""Changing the settings of a sweep that is already on disk."""

from collections.abc import Collection
from typing import Any

import msgspec
from omegaconf import OmegaConf

from sweeper.config.settings import Settings
from sweeper.errors import BadInput
from sweeper.plan.explain import explained, refuse_strangers


def override(settings: Settings, overrides: list[str], allowed: Collection[str]) -> Settings:
    for word in overrides:
        if "=" not in word or word.partition(".")[0] not in allowed:
            groups = ", ".join(f"{group}.*" for group in allowed)
            raise BadInput(f"'{word}' cannot be changed here. Valid keys: {groups}, as KEY=VALUE.")
    values = msgspec.to_builtins(settings)
    with explained():
        # Unresolved, and merged by hand: a stranger's folder must not be able to read our environment.
        changes: Any = OmegaConf.to_container(OmegaConf.from_dotlist(overrides), resolve=False)
        refuse_strangers(changes, values)
        return msgspec.convert(values | {key: values[key] | changes[key] for key in changes}, Settings)

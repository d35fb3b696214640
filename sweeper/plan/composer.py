"""Hydra, behind the few calls that planning needs."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from sweeper.plan.explain import explained, refuse_strangers
from sweeper.plan.options import CONF, Options
from sweeper.records.config.root import Config

Known = dict[tuple[str, ...], DictConfig]  # by overrides


@dataclass
class Composed:
    config: Config
    options: dict[str, str]  # by group


class Composer:
    def __init__(self, options: Options, known: Known | None = None) -> None:
        """Hydra takes a fifth of a second each time, so composers with the same options can share what is `known`."""
        self.options = options
        self._always = [f"hydra.searchpath=[{quote(f'file://{options.config_dir}')}]"] if options.config_dir else []
        self._known = {} if known is None else known

    def raw(self, overrides: list[str]) -> DictConfig:
        """With the `hydra` node, and not yet resolved."""
        if (key := tuple(overrides)) not in self._known:
            with explained():
                self._known[key] = compose("config", [*self._always, *overrides], return_hydra_config=True)
        return self._known[key]

    def sweep_dir(self, overrides: list[str]) -> tuple[Path, bool]:
        """The output folder, and whether the clock named it."""
        sweep = self.raw(overrides).hydra.sweep
        with explained():
            return Path(str(sweep.dir)).expanduser(), "${now:" in OmegaConf.to_yaml(sweep)

    def compose(self, overrides: list[str]) -> Composed:
        raw = self.raw(overrides)
        with explained():
            values: Any = OmegaConf.to_container(
                OmegaConf.masked_copy(raw, [str(key) for key in raw if key != "hydra"]),
                resolve=True,
                throw_on_missing=True,
            )
            config = msgspec.convert(msgspec.to_builtins(values), Config)
        refuse_strangers(values, msgspec.to_builtins(config))
        return Composed(config, {group: raw.hydra.runtime.choices.get(group) for group in self.options.groups})


@contextmanager
def composing(config_dir: str | None = None, known: Known | None = None) -> Iterator[Composer]:
    ConfigStore.instance().store("schema", Config)
    with initialize_config_dir(str(CONF), version_base="1.3"):
        yield Composer(Options(config_dir), known)


def quote(text: str) -> str:
    """As one value in Hydra's grammar, which takes few characters bare."""
    if re.fullmatch(r"[\w./@+-]+", text, re.ASCII) and not re.fullmatch(r"[\d_.e+-]+|null|true|false", text):
        return text
    return "'" + re.sub(r"(\\*)('|\Z)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), text) + "'"

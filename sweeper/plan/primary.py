"""A primary config of the user's own (--config-name, --config-path), read as the overrides that it stands for.

A file thus means what the same words on the command line mean. Its options do not leak into the baseline, and they
show in the cells' names and in the winner's overrides.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hydra import compose
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from sweeper.errors import BadInput, unknown
from sweeper.options.named import CONF
from sweeper.plan.composer import Composer, explained, initialised, searchpath, spelt
from sweeper.plan.grid import axes
from sweeper.plan.presets import Presets
from sweeper.plan.requests import for_hydra

DEFAULT_NAME = "config"
SET_BY_HYDRA = ("runtime", "overrides", "searchpath", "job.override_dirname", "job.config_name")
GIVEN_WHOLE = ("setups", "controls", "flags")  # Hydra cannot add their entries key by key


@dataclass
class Primary:
    path: Path
    content: DictConfig

    @property
    def searchpath(self) -> list[str]:
        with explained():
            return list(OmegaConf.select(self.content, "hydra.searchpath", default=[]))

    @property
    def recorded(self) -> list[str]:
        """The command line that it records, if it is a sweep's multirun.yaml."""
        record = unresolved(self.content).get("hydra", {}).get("overrides", {})
        return [*record.get("task", []), *record.get("hydra", [])]


def find_primary(name: str | None, config_path: str | None, config_dir: str | None) -> Primary | None:
    """The file that the flags name, or None for sweeper's own. Paths are relative to the current folder."""
    if not (name or config_path):
        return None
    file_name = f"{(name or DEFAULT_NAME).removesuffix('.yaml')}.yaml"
    places = [config_path] if config_path else [*filter(None, [config_dir]), "."]
    if not Path(places[0]).is_dir():
        raise BadInput(f"--config-{'path' if config_path else 'dir'} {places[0]} is not a folder.")
    path = next(filter(Path.is_file, (Path(place, file_name) for place in places)), None)
    if not path:
        if file_name == f"{DEFAULT_NAME}.yaml" and not config_path:
            return None
        where = " or ".join(str(Path(place).absolute()) for place in places)
        names = sorted(path.stem for place in places for path in Path(place).glob("*.yaml"))
        if names:
            raise unknown(f"config name in {where}:", file_name.removesuffix(".yaml"), names)
        raise BadInput(f"There is no {file_name} in {where}. Name its folder with --config-path.")
    try:
        with explained():
            content = OmegaConf.load(path)
    except (BadInput, OSError) as error:
        raise BadInput(f"{path} cannot be read: {error}") from error
    if not isinstance(content, DictConfig) or not OmegaConf.is_dict(
        content._get_node("hydra", validate_access=False) or content
    ):
        raise BadInput(f"{path} must hold keys and values, as must its `hydra`.")
    return Primary(path.absolute(), content)


def folder_of(entry: str) -> str:
    """The folder that an entry of hydra.searchpath names."""
    if not entry.startswith("pkg://"):
        return entry.removeprefix("file://")
    package, *inner = entry.removeprefix("pkg://").replace("/", ".").split(".")
    if not (package and (spec := find_spec(package)) and spec.submodule_search_locations):
        raise BadInput(f"hydra.searchpath names {entry}, but there is no package '{package}'.")
    return str(Path(next(iter(spec.submodule_search_locations)), *inner))


def compose_primary(primary: Primary, presets: Presets) -> DictConfig:
    """Let Hydra compose the file by its own rules. Types are checked later, on the overrides."""
    with initialised(primary.path.parent):
        ConfigStore.instance().store("schema", {})
        try:
            with explained():
                return compose(primary.path.name, [searchpath([CONF, *presets.folders])], return_hydra_config=True)
        except BadInput as error:
            lacks_defaults = "No match" in str(error) or "No earlier Group Default" in str(error)
            hint = "\nTo override sweeper's own defaults, start the list with `- config`." * lacks_defaults
            raise BadInput(f"{primary.path}: {error}{hint}") from error


def as_overrides(config: DictConfig, composer: Composer) -> list[str]:
    """The overrides that turn sweeper's own config into this one: its options, its values, then its sweep's axes."""
    values = unresolved(config)
    choices = {group.partition("@")[0]: name for group, name in values["hydra"]["runtime"]["choices"].items() if name}
    words = [f"+experiment={choices.pop('experiment')}"] if "experiment" in choices else []
    usual = composer.raw(words).hydra.runtime.choices
    # Other groups of the user's only hold values, which are in the config by now.
    ours = [group for group in choices if group in usual or group in composer.presets.plugins]
    words += [f"{group}={choices[group]}" for group in ours if usual.get(group) != choices[group]]

    base = unresolved(composer.raw(for_hydra([each[0] for each in axes(words, composer.presets).values()])))
    for tree in (values, base):
        tree |= tree.pop("plugins", {})
    params = values["hydra"]["sweeper"].pop("params", None) or {}
    for key, value in changes(values, base):
        if key in composer.presets.groups and not isinstance(value, dict):  # such as `model: ORG/NAME`
            words.append(f"{key}={spelt(value)}")
        elif not key.startswith(tuple(f"hydra.{each}" for each in SET_BY_HYDRA)):
            words.append(f"{'' if _has(base, key) else '+'}{key}={spelt(value)}")
    inherited = base["hydra"]["sweeper"].get("params") or {}
    return words + [f"{key}={value}" for key, value in params.items() if inherited.get(key) != value]


def changes(new: dict[str, Any], old: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The values of `new` that `old` lacks or has otherwise, by dotted key."""
    for key, value in new.items():
        if key in old and old[key] == value:
            continue
        before = old.get(key, {})
        if not (value and isinstance(value, dict) and isinstance(before, dict)):
            yield f"{prefix}{key}", value
        elif f"{prefix}{key}" in GIVEN_WHOLE:
            yield key, {name: entry for name, entry in value.items() if before.get(name) != entry}
        else:
            yield from changes(value, before, f"{prefix}{key}.")


def unresolved(config: DictConfig) -> Any:
    return OmegaConf.to_container(config, enum_to_str=True)


def _has(values: Any, key: str) -> bool:
    """Whether a value can be set at this key without Hydra's `+`."""
    first, _, rest = key.partition(".")
    return (
        key not in GIVEN_WHOLE
        and isinstance(values, dict)
        and first in values
        and (not rest or _has(values[first], rest))
    )

"""Composing a config with Hydra, validating it against the schema, and putting its errors in the user's terms."""

import json
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, is_dataclass
from pathlib import Path
from typing import Any

import msgspec
import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from sweeper.config import LauncherKind, Positive, Settings, Workload
from sweeper.errors import BadInput, unknown
from sweeper.options.named import CONF
from sweeper.options.setup import SETUP_GROUPS, Setup
from sweeper.plan import submitit_keys
from sweeper.plan.compositions import Known, composed
from sweeper.plan.presets import OFF, Presets
from sweeper.records import Condition, group_of


@dataclass
class NamedSetup:
    use: list[str] = field(default_factory=list)
    when: Condition | None = None


@dataclass
class Search:
    """Each move is tried on the leader so far. A move lists alternatives; the first that works counts."""

    moves: list[list[str]] = field(default_factory=list)
    budgets: list[str] = field(default_factory=list)  # what the move `memory` chooses among
    savers: list[list[str]] = field(default_factory=list)  # the moves that `memory` adds up until a setup fits
    minutes: Positive | None = None  # of cells' work, after which no more are started


@dataclass
class Config(Settings, Setup, Workload):
    plugins: dict[str, Any] = field(default_factory=dict)  # the YAML of the user's own option groups
    baseline: dict[str, str | None] = field(default_factory=lambda: dict.fromkeys(SETUP_GROUPS))
    setups: dict[str, NamedSetup] = field(default_factory=dict)
    controls: dict[str, NamedSetup] = field(default_factory=dict)  # cells that must be rejected
    search: Search = field(default_factory=Search)
    on_cpu: list[str] = field(default_factory=list)  # overrides of the workload that scale it down for a CPU


@dataclass
class Composed:
    config: Config
    options: dict[str, str]  # the chosen option's name, by group


class Composer:
    def __init__(self, presets: Presets, known: Known | None = None) -> None:
        """Hydra takes a fifth of a second each time, so composers with the same presets can share what is `known`."""
        self.presets = presets
        self._always = [searchpath(presets.folders)] if presets.folders else []
        self._known = {} if known is None else known
        self.variables_read: set[str] = set()  # from the environment, by the configs composed so far

    def raw(self, overrides: list[str]) -> DictConfig:
        """The composed config, with its `hydra` node, and not yet resolved."""
        with explained():
            return composed(overrides, self.whole, self.presets, self._known)

    def whole(self, overrides: list[str]) -> DictConfig:
        """The same, with Hydra's record of every override."""
        with explained():
            return compose("config", [*self._always, *overrides], return_hydra_config=True)

    def show_info(self, topic: str, overrides: list[str]) -> None:
        """Print what Hydra's --info prints."""
        hydra = GlobalHydra.instance().hydra
        assert hydra
        hydra.show_info(topic, "config", [*self._always, *overrides])

    def note_variables(self, unresolved: str) -> None:
        self.variables_read.update(re.findall(r"oc\.env\s*:\W*(\w+)", unresolved))

    def sweep_dir(self, overrides: list[str]) -> tuple[Path, bool]:
        """The output folder, and whether the clock named it."""
        sweep = self.raw(overrides).hydra.sweep
        if re.search(r"\$\{(?!now:)", OmegaConf.to_yaml(OmegaConf.masked_copy(sweep, "dir"))):
            sweep = self.whole(overrides).hydra.sweep
        with explained():
            return Path(str(sweep.dir)).expanduser(), "${now:" in OmegaConf.to_yaml(sweep)

    def compose(self, overrides: list[str]) -> Composed:
        raw = self.raw(overrides)
        with explained():
            job = OmegaConf.masked_copy(raw, [str(key) for key in raw if key != "hydra"])
            self.note_variables(str(job))
            values: Any = OmegaConf.to_container(job, resolve=True, throw_on_missing=True)
            config = msgspec.convert(msgspec.to_builtins(values), Config)
        refuse_unknown_keys(values, msgspec.to_builtins(config))
        chosen = {key.partition("@")[0]: name for key, name in raw.hydra.runtime.choices.items()}
        return Composed(config, dict.fromkeys(self.presets.plugins, OFF) | chosen)


@contextmanager
def composing(options: Presets | str | None = None, known: Known | None = None) -> Iterator[Composer]:
    """A composer with these presets, or with the options in this folder."""
    with initialised(CONF):
        with _without_migration_warnings():
            ConfigStore.instance().store("schema", Config)
        yield Composer(options if isinstance(options, Presets) else Presets(options), known)


@contextmanager
def initialised(folder: Path) -> Iterator[None]:
    with ExitStack() as stack:
        with _without_migration_warnings():
            stack.enter_context(initialize_config_dir(str(folder), job_name="sweeper", version_base="1.3"))
            submitit_keys.register()  # after Hydra's search for plugins, in which the real launcher registers its own
        yield


@contextmanager
def _without_migration_warnings() -> Iterator[None]:
    """Hydra 1.4 warns of calls that have no other form in 1.3, which a user can do nothing about."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The version_base parameter|ConfigStore config .* is already registered")
        yield


def searchpath(folders: Iterable[Path]) -> str:
    return f"hydra.searchpath={spelt([f'file://{folder}' for folder in folders])}"


def parsed_value(override: str) -> Any:
    with explained():
        return OverridesParser.create().parse_overrides([override])[0].value()


def spelt(value: Any, literal: bool = False) -> str:
    """A value in Hydra's grammar. With `literal`, a `${` in it starts no interpolation."""
    if isinstance(value, dict):
        keys = (re.sub(r"[\\()\[\]{}:=, \t]", r"\\\g<0>", str(key)) for key in value)
        return (
            "{"
            + ",".join(f"{key}:{spelt(each, literal)}" for key, each in zip(keys, value.values(), strict=True))
            + "}"
        )
    if isinstance(value, list):
        return f"[{','.join(spelt(each, literal) for each in value)}]"
    if isinstance(value, str):
        return quote(value.replace("${", "\\${") if literal else value)
    return "null" if value is None else str(value).lower()


def quote(text: str) -> str:
    """Quote text as one value in Hydra's grammar, which takes few characters unquoted."""
    other_type = re.fullmatch(r"[\d_.e+-]+|null|true|false|[+-]?(inf|nan)", text, re.IGNORECASE)
    if re.fullmatch(r"[\w./@+-]+", text, re.ASCII) and not other_type:
        return text
    return "'" + re.sub(r"(\\*)('|\Z)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), text) + "'"


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except msgspec.ValidationError as error:
        problem, _, key = str(error).partition(" - at `$.")
        raise BadInput(f"Bad value for {key.rstrip('`')}: {problem.replace('`', '')}.") from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        raise _explain(error) from error


def _explain(error: Exception) -> BadInput:
    cause = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else error
    if isinstance(cause, MissingMandatoryValue):
        return BadInput(f"{cause.full_key} must be set: add {cause.full_key}=... to the command.")
    if not isinstance(cause, OmegaConfBaseException):
        return BadInput(str(error).split("\nConfig search path")[0].strip())
    key = str(cause.full_key)
    problem = str(cause).splitlines()[0]
    if key.startswith("hydra.launcher.") and "BasicLauncherConf" in str(cause):
        return submitit_keys.needs_plugin(key.removeprefix("hydra.launcher."))
    parent = getattr(cause, "parent_node", None)
    if isinstance(parent, DictConfig) and re.match(r"Key '.*' (is )?not in", problem):
        prefix = key[: key.rfind(".") + 1]
        return unknown("key", key, [f"{prefix}{name!s}" for name in parent if name != "hydra"])
    if "subclass of NamedSetup" in problem:  # Hydra cannot add one key by key
        return BadInput(f"Give {key} whole, under setups or controls: \"+setups={{{key}:{{use:['kernels=liger']}}}}\".")
    return BadInput(f"Bad value for {key}: {problem}.")


def refuse_unknown_keys(given: Any, known: Any, prefix: str = "") -> None:
    """Refuse keys outside the schema. Hydra lets `+key=value` add anything, so a misspelt key would do nothing."""
    if isinstance(given, dict) and isinstance(known, dict):
        for key, value in given.items():
            if key not in known:
                raise unknown("key", f"{prefix}{key}", [f"{prefix}{name}" for name in known])
            refuse_unknown_keys(value, known[key], f"{prefix}{key}.")


def override(settings: Settings, overrides: list[str], allowed: Collection[str]) -> Settings:
    """Change the settings of a sweep that is already on disk."""
    overrides = [each for word in overrides for each in _in_our_keys(word, settings)]
    for word in overrides:
        if "=" not in word or group_of(word) not in allowed or word[0] in "+~":
            groups = ", ".join(key + ".*" * is_dataclass(getattr(settings, key)) for key in allowed)
            raise BadInput(f"'{word}' cannot be changed here. Valid keys: {groups}, as KEY=VALUE.")
    values = msgspec.to_builtins(settings)
    with explained():
        # Unresolved, and merged by hand: someone else's folder must not be able to read our environment.
        changes: Any = OmegaConf.to_container(OmegaConf.from_dotlist(overrides), resolve=False)
        refuse_unknown_keys(changes, values)
        nested = {
            key: values[key] | change
            for key, change in changes.items()
            if isinstance(values[key], dict) and isinstance(change, dict)
        }
        return msgspec.convert(values | changes | nested, Settings)


def _in_our_keys(word: str, settings: Settings) -> list[str]:
    """Spell a group's option, or a key of Hydra's submitit launcher, as keys of the settings."""
    key, _, value = word.partition("=")
    if key in ("launcher", "tracker"):
        return [f"{key}.kind={value}"]
    if not key.startswith("hydra.launcher."):
        return [word]
    target = submitit_keys.LOCAL if settings.launcher.kind is LauncherKind.local else submitit_keys.SLURM
    node = {"_target_": target, key.removeprefix("hydra.launcher."): parsed_value(word)}
    submitit_keys.require_mappable(node)
    return [f"{ours}={json.dumps(each)}" for _, ours, each in submitit_keys.translate(node)]

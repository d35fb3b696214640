"""From all that Hydra's users type to plain overrides of sweeper's keys, and the record of it in multirun.yaml."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from sweeper.errors import BadInput, unknown
from sweeper.plan import submitit_keys
from sweeper.plan.composer import Composer, Config, composing, explained, parsed_value, spelt
from sweeper.plan.presets import ConfigFlags, Presets
from sweeper.plan.primary import as_overrides, changes, compose_primary, find_primary, folder_of, unresolved
from sweeper.plan.requests import for_hydra, grid
from sweeper.records import files

# Of Hydra's own node, what a sweep acts on, what Hydra fills in, and what only other keys' interpolations read.
HONOURED = ("launcher.", "sweeper.", "sweep.dir", "run.dir", "searchpath", "mode", "runtime.", "overrides.", "job.")


@dataclass
class CommandLine:
    composer: Composer
    given: list[str]  # the primary config's overrides, then the typed ones
    overrides: list[str]  # the same, with each `~key` and each of Hydra's own keys put as a key of ours
    config: DictConfig  # of the grid's first point, with Hydra's node

    @property
    def first_point(self) -> list[str]:
        return _first_point(self.overrides, self.composer)

    @property
    def ignored(self) -> list[str]:
        """The settings of Hydra's that were changed, but that nothing in a sweep corresponds to."""
        changed = dict(changes(unresolved(self.config.hydra), unresolved(self.composer.raw([]).hydra)))
        keys = [key for key, value in changed.items() if not key.startswith(HONOURED) or (key == "job.chdir" and value)]
        return list(
            dict.fromkeys(f"hydra.{re.sub(r'(logging|callbacks|help)[.].*', lambda m: m[1], key)}" for key in keys)
        )

    def multirun(self) -> dict[str, Any]:
        """The content of multirun.yaml. Interpolations stay unresolved, so that no secret is written."""
        record = unresolved(self.config)
        hydra = record["hydra"]
        own = [word for word in self.given if re.match(r"[+~]*hydra[./]", word)]
        hydra["overrides"] = {"hydra": own, "task": [word for word in self.given if word not in own]}
        hydra["mode"], hydra["job"]["env_set"] = "MULTIRUN", _env_set(self.config)
        return record


@contextmanager
def reading(typed: Sequence[str], flags: ConfigFlags) -> Iterator[CommandLine]:
    primary = find_primary(flags.config_name, flags.config_path, flags.config_dir)
    entries = primary.searchpath if primary else []
    for word in (word for word in typed if key_of(word) == "hydra.searchpath"):
        entries = parsed_value(word)
        if not isinstance(entries, list):
            raise BadInput(f"'{word}': hydra.searchpath takes a list, such as [file://conf].")
    folders = [*([str(primary.path.parent)] if primary else []), *(folder_of(str(entry)) for entry in entries)]
    missing = next((folder for folder in folders if not Path(folder).is_dir()), None)
    if missing:
        raise BadInput(f"hydra.searchpath names {missing}, which is not a folder.")
    presets = Presets(flags.config_dir, *folders)
    own = compose_primary(primary, presets) if primary and not primary.recorded else None

    with composing(presets) as composer:
        saved = as_overrides(own, composer) if own else primary.recorded if primary else []
        given = [word for word in (*saved, *typed) if key_of(word) != "hydra.searchpath"]
        overrides = _without_deletions(given, composer)
        weaker, stronger = _from_hydras_node(_current(overrides, composer), typed, composer)
        overrides = [*weaker, *overrides, *stronger]
        yield CommandLine(composer, given, overrides, _current(overrides, composer))


def _current(overrides: list[str], composer: Composer) -> DictConfig:
    """Compose the grid's first point, and make it the config that `${hydra:...}` reads."""
    config = deepcopy(composer.raw(_first_point(overrides, composer)))
    HydraConfig.instance().set_config(config)
    return config


def key_of(override: str) -> str:
    return override.lstrip("+~").partition("=")[0].strip()


def _first_point(overrides: list[str], composer: Composer) -> list[str]:
    return for_hydra([words[0] for words in grid(overrides, composer).values()])


def _without_deletions(words: list[str], composer: Composer) -> list[str]:
    """Replace each `~key`: a group or a key of the schema returns to its default, and any other entry is deleted."""
    kept: list[str] = []
    for word in words:
        kept = _deleted(word, kept, words, composer) if word.startswith("~") else [*kept, word]
    return kept


def _deleted(word: str, earlier: list[str], words: list[str], composer: Composer) -> list[str]:
    key = key_of(word)
    if not key:
        raise BadInput(f"'{word}' names no key to delete. Write ~KEY.")
    kept = [each for each in earlier if not f"{key_of(each)}.".startswith(f"{key}.")]
    # Hydra chooses all options before it deletes anything, wherever they stand on the command line.
    later = [each for each in words[words.index(word) :] if each[0] != "~" and key_of(each) in composer.presets.groups]
    later = [each for each in later if key_of(each) != key]
    before, after = (composer.raw(_first_point([*each, *later], composer)) for each in (earlier, kept))
    is_group = key in composer.presets.groups or key.startswith("hydra/")
    if "=" in word:
        mention = next((each for each in reversed(earlier) if is_group and key_of(each) == key), None)
        with explained():
            held = before.hydra.runtime.choices.get(key) if is_group else OmegaConf.select(before, key)
        held = parsed_value(mention) if mention else held
        if held != parsed_value(word):
            raise BadInput(f"'{word}' deletes nothing, since {key} is {held}.")

    if is_group:
        usual = composer.raw([]).hydra.runtime.choices.get(key, "none" if key in composer.presets.plugins else None)
        differs = after.hydra.runtime.choices.get(key, usual) != usual or key in grid([*kept, *later], composer)
        return [*kept, f"{key}={usual}"] if usual and differs else kept
    defaults = files.flatten(msgspec.to_builtins(Config()))
    present = files.flatten(unresolved(after))
    if key in defaults:
        return [*kept, f"{key}={spelt(defaults[key])}"]
    if any(f"{each}.".startswith(f"{key}.") for each in present) and OmegaConf.select(after, key) is not None:
        return [*kept, f"~{key}"]
    if kept == earlier and key not in present and OmegaConf.select(after, key) is None:
        parent = key[: key.rfind(".") + 1]
        siblings = {parent + each.removeprefix(parent).partition(".")[0] for each in present if each.startswith(parent)}
        raise unknown("key", key, sorted(siblings))
    return kept


def _from_hydras_node(config: DictConfig, words: Sequence[str], composer: Composer) -> tuple[list[str], list[str]]:
    """Overrides for Hydra's own settings: those that go before the command line, and those typed, which go after."""
    typed = list(map(key_of, words))
    hydra = unresolved(config.hydra)
    usual = unresolved(composer.raw([]).hydra)
    group = next((key for key in ("launcher", "sweeper") if not isinstance(hydra[key], dict)), None)
    if group:
        raise BadInput(f"hydra.{group} takes no value. Choose an option with a slash: hydra/{group}={hydra[group]}")
    sweeper = hydra["sweeper"].get("_target_")
    if sweeper != usual["sweeper"]["_target_"]:
        raise BadInput(f"sweeper cannot use Hydra's sweeper {sweeper}. It runs a grid, or searches: +experiment=auto.")
    submitit_keys.require_mappable(hydra["launcher"])
    composer.note_variables(str(hydra["launcher"]))
    with explained():
        launcher: Any = OmegaConf.to_container(config.hydra.launcher, resolve=True)

    mapped = []  # Hydra's key, ours, and the override
    if launcher["_target_"] != submitit_keys.BASIC:
        kind = "slurm" if launcher["_target_"] == submitit_keys.SLURM else "local"
        mapped.append(("hydra/launcher", "launcher", f"launcher={kind}"))
    for theirs, ours, value in submitit_keys.translate(launcher):
        mapped.append((f"hydra.launcher.{theirs}", ours, f"++{ours}={spelt(value, literal=True)}"))
    for name, value in _env_set(config).items():
        mapped.append(("hydra.job.env_set", f"env.{name}", f"++env.{name}={spelt(str(value))}"))
    is_set = {key: hydra[key]["dir"] != usual[key]["dir"] for key in ("run", "sweep")}
    if is_set["run"] and "hydra.sweep.dir" not in typed and ("hydra.run.dir" in typed or not is_set["sweep"]):
        quoted = "'" + spelt(hydra["run"]["dir"]).strip("'") + "'"
        mapped.append(("hydra.run.dir", "hydra.sweep.dir", f"hydra.sweep.dir={quoted}"))

    weaker: list[str] = []
    stronger: list[str] = []
    for theirs, ours, override in mapped:
        was_typed = any(f"{key}.".startswith(f"{theirs}.") for key in typed)
        # A time limit stands for two keys, of which either can be refined.
        if was_typed and ours in typed and override not in words and theirs != "hydra.launcher.timeout_min":
            raise BadInput(f"{theirs} stands for {ours}, and both are given. Give only one.")
        (stronger if was_typed and ours not in typed else weaker).append(override)
    return weaker, stronger


def _env_set(config: DictConfig) -> dict[str, Any]:
    """hydra.job.env_set, less what Hydra copied into it for env_copy: jobs inherit those variables anyway."""
    job = unresolved(config.hydra.job)
    return {name: value for name, value in job["env_set"].items() if name not in job["env_copy"]}

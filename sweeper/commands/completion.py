"""Tab completion (--shell-completion). The shells' scripts are Hydra's; the candidates are ours."""

import os
import re
import sys
from argparse import ArgumentParser
from collections.abc import Callable, Collection
from contextlib import suppress

import msgspec
from hydra._internal.core_plugins.bash_completion import BashCompletion
from hydra._internal.core_plugins.fish_completion import FishCompletion

from sweeper.errors import BadInput
from sweeper.plan import submitit_keys
from sweeper.plan.composer import Config
from sweeper.plan.presets import Presets
from sweeper.records import files

SHELLS = {"bash": BashCompletion, "zsh": BashCompletion, "fish": FishCompletion}
FOLDER_FLAGS = ("--config-dir", "-cd", "--config-path", "-cp")
HYDRAS_OPTIONS = {"hydra/launcher": ["submitit_local", "submitit_slurm"]}

ParserOf = Callable[[str | None], ArgumentParser]  # by command; None for a sweep


def complete(request: list[str], commands: Collection[str], parser_of: ParserOf) -> int:
    action, _, shell = " ".join(request).partition("=")
    if action not in ("install", "uninstall", "query") or shell not in SHELLS:
        raise BadInput(f"--shell-completion takes install=SHELL or uninstall=SHELL, for {', '.join(SHELLS)}.")
    if action == "query":
        found = candidates(os.environ.get("COMP_LINE", ""), commands, parser_of)
        print(*found, sep="\n" if shell == "fish" else " ")
    else:
        sys.argv[0] = "sweeper"  # Hydra takes the command's name from here
        getattr(SHELLS[shell](None), action)()  # type: ignore[arg-type]
    return 0


def candidates(line: str, commands: Collection[str], parser_of: ParserOf) -> list[str]:
    """The words that the line's last word may become. With none, the shell offers files."""
    *before, word = re.split(r"\s+", line.lstrip())
    command = before[1] if before[1:] and before[1] in commands else None
    flags = parser_of(command)._option_string_actions
    if "--" in before or not before:
        return []
    if word.startswith("-"):
        found = list(flags)
    elif (flag := flags.get(before[-1])) and flag.nargs != 0:
        found = list(map(str, flag.choices or ()))
    elif command in (None, "tune") or (command in ("report", "resume") and before[2:]):
        found = _overrides(word, _presets(before)) + ([] if before[1:] else list(commands))
    else:
        found = []
    return sorted({each for each in found if each.startswith(word)})


def _presets(words: list[str]) -> Presets:
    pairs = re.findall(rf"(?:^| )(?:{'|'.join(FOLDER_FLAGS)})[ =](\S+)", " ".join(words))
    with suppress(BadInput):  # the command itself will say what is wrong with them
        return Presets(*map(os.path.expanduser, pairs))
    return Presets()


def _overrides(word: str, presets: Presets) -> list[str]:
    groups = presets.groups | HYDRAS_OPTIONS
    defaults = files.flatten(msgspec.to_builtins(Config()))
    key, is_value, value = word.lstrip("+~").partition("=")
    if is_value:
        start = word[: len(word) - len(value.rpartition(",")[2])]
        names = groups.get(key) or (["true", "false"] if isinstance(defaults.get(key), bool) else [])
        is_path = key in ("model", "data") or key.endswith((".path", ".dir"))
        typed = word.removeprefix(start)
        paths = BashCompletion.complete_files(typed if "/" in typed else f"./{typed}") if is_path and typed else []
        return [start + each for each in (*names, *(path if "/" in typed else path[2:] for path in paths))]
    sign = word.removesuffix(key)
    launcher = (f"hydra.launcher.{name}" for name in ("timeout_min", *submitit_keys.SHARED, *submitit_keys.ON_SLURM))
    # One level at a time, as a shell completes a path.
    steps = (
        re.match(rf"{re.escape(key)}[^.]*\.?", each) for each in (*groups, *defaults, *launcher, "hydra.sweep.dir")
    )
    return [sign + step[0] + "=" * (sign != "~" and not step[0].endswith(".")) for step in steps if step]

"""The overrides of `sweeper run`, which change a winner's options, or fix some for the search."""

from dataclasses import replace
from pathlib import Path

from sweeper.config import Select, Settings
from sweeper.errors import BadInput
from sweeper.options.prefix import WITH_DROPOUT
from sweeper.options.setup import SETUP_GROUPS
from sweeper.plan import requests
from sweeper.plan.composer import composing, override
from sweeper.plan.grid import axes
from sweeper.plan.tuning import DECIDED
from sweeper.records import Choice, Move, Winner, group_of
from sweeper.records.trainings import Tuning

FOLDER_KEY = "hydra.sweep.dir"
SETTINGS = ("select", "check")
OPTIONS = (*(group for group in SETUP_GROUPS if group not in DECIDED), "deterministic")


def changed(winner: Winner, overrides: list[str]) -> Winner:
    """An option replaces the winner's, and a key changes it. What they leave open is filled in by the run."""
    _require_valid(overrides, SETTINGS)
    own = Settings(check=winner.check, select=Select(winner.memory_limit_gb))
    settings = override(own, _of(overrides, SETTINGS), SETTINGS)
    winner = replace(winner, check=settings.check, memory_limit_gb=settings.select.memory_gb)
    if not _of(overrides, OPTIONS):
        return winner
    choice = Choice(winner.setup, winner.overrides)
    if winner.as_written:
        choice = Choice.plain().with_option("precision", winner.setup.precision)
    choice = _with_options(choice, _of(overrides, OPTIONS))
    return replace(winner, setup=choice.setup, overrides=choice.overrides, peak_memory_gb=None)


def of_tuning(overrides: list[str]) -> tuple[Tuning, Settings, Path | None]:
    """Read a run's overrides into the options that its search keeps, its settings, and its folder, if named."""
    allowed = (*SETTINGS, "tracker", "price_per_gpu_hour")
    folders = [word for word in overrides if word.startswith(f"{FOLDER_KEY}=")]
    _require_valid([word for word in overrides if word not in folders], allowed, FOLDER_KEY)
    settings = override(Settings(), _of(overrides, allowed), allowed)
    words = _of(overrides, OPTIONS)
    choice = _with_options(Choice.plain(), words) if words else Choice.plain()
    pinned = list(dict.fromkeys(group_of(word) for word in words if not word.startswith(WITH_DROPOUT)))
    tuning = Tuning(choice, pinned, settings.check, settings.select)
    if not folders:
        return tuning, settings, None
    with composing() as composer:
        (word,) = axes(folders, composer.presets)[FOLDER_KEY]
        return tuning, settings, composer.sweep_dir([str(word)])[0]


def _with_options(choice: Choice, words: list[str]) -> Choice:
    groups = list(dict.fromkeys(map(group_of, words)))
    named = {word.partition("=")[0] for word in words}
    kept = [word for word in choice.overrides if group_of(word) in groups and group_of(word) not in named]
    with composing() as composer:
        choice = choice.moved(Move(groups, requests.choose([*kept, *words], composer, "`run`")))
    if "batching" in groups and "attention" not in groups:  # the earlier one was chosen for other batches
        choice = choice.with_named("attention=auto")
    return choice


def _of(overrides: list[str], groups: tuple[str, ...]) -> list[str]:
    return [word for word in overrides if group_of(word) in groups]


def _require_valid(overrides: list[str], settings: tuple[str, ...], *more: str) -> None:
    for word in overrides:
        if "=" not in word or group_of(word) not in (*OPTIONS, *settings):
            valid = ", ".join([*OPTIONS, *settings, *more])
            raise BadInput(f"'{word}' cannot be set with `run`. Valid keys: {valid}, as KEY=VALUE.")

"""The overrides of `sweeper run`, which change a winner's options."""

from dataclasses import replace

from sweeper.config import Select, Settings
from sweeper.errors import BadInput
from sweeper.options.setup import SETUP_GROUPS, Setup
from sweeper.plan import requests
from sweeper.plan.composer import composing, override
from sweeper.plan.tuning import DECIDED
from sweeper.records import Choice, Move, Winner, group_of

SETTINGS = ("select", "check")
OPTIONS = (*(group for group in SETUP_GROUPS if group not in DECIDED), "deterministic")


def changed(winner: Winner, overrides: list[str]) -> Winner:
    """An option replaces the winner's, and a key changes it. What they leave open is filled in by the run."""
    for word in overrides:
        if "=" not in word or group_of(word) not in (*OPTIONS, *SETTINGS):
            valid = ", ".join([*OPTIONS, "select.memory_gb", "check.*"])
            raise BadInput(f"'{word}' cannot be set with `run`. Valid keys: {valid}, as KEY=VALUE.")
    own = Settings(check=winner.check, select=Select(winner.memory_limit_gb))
    settings = override(own, [word for word in overrides if group_of(word) in SETTINGS], SETTINGS)
    winner = replace(winner, check=settings.check, memory_limit_gb=settings.select.memory_gb)
    words = [word for word in overrides if group_of(word) in OPTIONS]
    if not words:
        return winner

    groups = list(dict.fromkeys(map(group_of, words)))
    named = {word.partition("=")[0] for word in words}
    with composing() as composer:
        choice = Choice(winner.setup, winner.overrides)
        if winner.as_written:
            plain = requests.choose([], composer, "run")
            choice = plain.with_option("precision", winner.setup.precision)
        kept = [word for word in choice.overrides if group_of(word) in groups and group_of(word) not in named]
        choice = choice.moved(Move(groups, requests.choose([*kept, *words], composer, "`run`")))
    if "batching" in groups and "attention" not in groups:  # the winner's was chosen for its own batches
        choice = choice.with_option("attention", Setup().attention)
    return replace(winner, setup=choice.setup, overrides=choice.overrides, peak_memory_gb=None)

"""`sweeper.auto`: what `sweeper run --` does, from one line of a notebook or a script."""

from dataclasses import replace
from functools import wraps
from typing import Any

from sweeper import hook, versions
from sweeper.commands import run
from sweeper.commands.run_folder import RunFolder
from sweeper.records.trainings import Training, Tuning
from sweeper.runtime.process import share_caches

ASKED = "sweeper_auto"  # the attribute of our `Trainer.train` that holds the latest call's arguments


def auto(*overrides: str) -> None:
    """From here on, each `train()` of a transformers Trainer tunes itself, and writes an output folder.

    `overrides` are those of `sweeper run`, such as "precision=bf16". A second call replaces the first.
    Under `sweeper run` or `sweeper tune`, the command line decides, and this does nothing.
    """
    if hook.current_order():
        return
    versions.require_supported()
    asked = run.read_tuning(list(overrides), command=[])
    share_caches()
    from transformers import Trainer

    if not hasattr(Trainer.train, ASKED):
        Trainer.train = _tuning(Trainer.train)
    getattr(Trainer.train, ASKED)[:] = asked


def _tuning(own_train: Any) -> Any:
    asked: list[Any] = []

    @wraps(own_train)
    def train(trainer: Any, *args: Any, **keywords: Any) -> Any:
        from sweeper.loops.trainer.mixin import WinnerMixin
        from sweeper.loops.trainer.tuning import TuningRun

        if isinstance(trainer, WinnerMixin):  # which has been given a winner
            return own_train(trainer, *args, **keywords)
        tuning: Tuning = asked[0]
        folder: RunFolder = replace(asked[1])
        notes: list[Training] = []
        try:
            with TuningRun(trainer, tuning, strict=False, note=notes.append).attached():
                return own_train(trainer, *args, **keywords)
        finally:
            if trainer.is_world_process_zero():
                run.conclude(notes[-1:], folder)

    setattr(train, ASKED, asked)
    return train

"""`sweeper.auto`: what `sweeper run --` does, from one line of a notebook or a script."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial, wraps
from typing import TYPE_CHECKING, Any

from sweeper import hook, versions
from sweeper.commands import run
from sweeper.commands.run_folder import RunFolder
from sweeper.records.trainings import Training, Tuning
from sweeper.runtime.process import share_caches

if TYPE_CHECKING:
    from sweeper.loops.watched.discovery import Sighting
    from sweeper.loops.watched.watcher import Listener


def auto(*overrides: str) -> None:
    """From here on, each training tunes itself, and writes an output folder.

    `overrides` are those of `sweeper run`, such as "precision=bf16". A second call replaces the first.
    Under `sweeper run` or `sweeper tune`, the command line decides, and this does nothing.
    """
    if hook.current_order():
        return
    versions.require_supported()
    tuning, folder = run.read_tuning(list(overrides), command=[])
    share_caches()
    takeover = _takeover()
    takeover.tuning = tuning
    takeover.folder = folder


class _Takeover:
    tuning: Tuning
    folder: RunFolder  # each training writes a copy

    def __init__(self) -> None:
        from transformers import Trainer

        from sweeper.loops.watched.watcher import Watcher

        self._watcher = Watcher(self._begin)
        own_train = Trainer.train

        @wraps(own_train)
        def train(trainer: Any, *args: Any, **keywords: Any) -> Any:
            self._watcher.end_training()
            with self._watcher.suspended():
                return self._train(trainer, partial(own_train, trainer, *args, **keywords))

        Trainer.train = train

    def _train(self, trainer: Any, own_train: Callable[[], Any]) -> Any:
        from sweeper.loops.trainer.mixin import WinnerMixin
        from sweeper.loops.trainer.tuning import TuningRun

        if isinstance(trainer, WinnerMixin):  # which has been given a winner
            return own_train()
        folder = replace(self.folder)
        notes: list[Training] = []
        try:
            with TuningRun(trainer, self.tuning, strict=False, note=notes.append).attached():
                return own_train()
        finally:
            if trainer.is_world_process_zero():
                run.conclude(notes[-1:], folder)

    def _begin(self, sighting: "Sighting") -> "Listener | None":
        """Nothing marks the end of a loop in a notebook, so its folder is written whenever its search settles."""
        from sweeper.loops.watched.run import begin
        from sweeper.runtime import ranks

        folder = replace(self.folder)
        is_main = not ranks.own()

        def note(training: Training) -> None:
            if is_main and training.tuned and training.tuned.settled:
                run.write_folder(folder, [training])

        return begin(self._watcher, sighting, self.tuning, strict=False, note=note)


_takeover = cache(_Takeover)

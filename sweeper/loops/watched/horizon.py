"""How many steps a script's loop will take. It need not say, so a search reckons with a multiple of those so far."""

import gc
import inspect
import re
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from sweeper.libraries import package_of
from sweeper.loops.watched.discovery import LIGHTNING

TIMES_SO_FAR = 4  # so trials that a short run cannot repay cost it a small part of what it has taken
STEPS = re.compile(r"((max|num|n|total)_)?(train(ing)?_)?(steps|iters|iterations)", re.IGNORECASE)
EPOCHS = re.compile(r"((max|num|n|total)_)?(train(ing)?_)?epochs", re.IGNORECASE)
SETTINGS = re.compile(r"args|opts?|options|flags|hparams|cfg|conf(ig)?", re.IGNORECASE)


def stated_steps(optimizer: Any) -> int:
    """The run's length by a schedule that advances with each step, or by Lightning's trainer.

    0 if neither says. Ask after two steps.
    """
    kinds: dict[type, bool] = {}
    found = [0]
    for each in gc.get_objects():
        kind = type(each)
        if kind not in kinds:
            kinds[kind] = issubclass(kind, LRScheduler) or (
                kind.__name__ == "Trainer" and package_of(kind) in LIGHTNING
            )
        if kinds[kind]:
            found.append(_of_schedule(each, optimizer) if isinstance(each, LRScheduler) else _of_lightning(each))
    return max(found)


def guessed_steps(batches_per_step: int, loader_length: int) -> int:
    """The run's length by the names of the script's variables, such as `max_iters` or `args.epochs`.

    Only a search goes by it.
    """
    counts = [(name, value) for name, value in _variables() if type(value) is int and value > 0]
    epochs = min((value for name, value in counts if EPOCHS.fullmatch(name)), default=0)
    limits = [value for name, value in counts if STEPS.fullmatch(name)]
    return min(filter(None, [*limits, epochs * loader_length // max(1, batches_per_step)]), default=0)


def steps_left(stated: int, taken: int) -> int:
    return stated - taken if stated >= taken else TIMES_SO_FAR * taken


def _of_schedule(schedule: Any, optimizer: Any) -> int:
    if schedule.optimizer is not optimizer or schedule.last_epoch < 1:
        return 0
    settings = vars(schedule) | getattr(next(iter(getattr(schedule, "lr_lambdas", ())), None), "keywords", {})
    return next((int(settings[key]) for key in ("num_training_steps", "total_steps", "T_max") if key in settings), 0)


def _of_lightning(trainer: Any) -> int:
    if not trainer.training:
        return 0
    by_epochs = trainer.num_training_batches / trainer.accumulate_grad_batches * (trainer.max_epochs or -1)
    return int(min((each for each in (trainer.max_steps, by_epochs) if 0 < each < float("inf")), default=0))


def _variables() -> Iterator[tuple[str, Any]]:
    """Yield the variables of the script's running functions, with the fields of their settings."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_globals.get("__name__") == "__main__":
            for name, value in (frame.f_globals | _locals_of(frame)).items():
                yield name, value
                if SETTINGS.fullmatch(name):
                    fields = value if type(value) is dict else getattr(value, "__dict__", {})
                    yield from ((str(key), field) for key, field in fields.items())
        frame = frame.f_back


def _locals_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13, a function keeps the dict that is made for this, and with it one step's tensors for good."""
    snapshot = frame.f_locals
    found = dict(snapshot)
    is_only_ours = sys.getrefcount(snapshot) == 3  # the frame's, the variable and the argument; no `locals()` has it
    if type(snapshot) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED and is_only_ours:
        snapshot.clear()
    return found

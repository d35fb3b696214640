"""How many steps a script's loop will take. It need not say, so a search reckons with a multiple of those so far."""

import gc
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from sweeper.libraries import package_of
from sweeper.loops.watched.discovery import LIGHTNING

TIMES_SO_FAR = 4  # so trials that a short run cannot repay cost it a small part of what it has taken


def stated_steps(optimizer: Any) -> int:
    """By a schedule that advances with each step, or by Lightning's trainer. 0 if neither says. Ask after two steps."""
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

"""`sweeper run`, inside the user's command: each training runs under the winner, or tunes itself."""

import os
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import msgspec

from sweeper.errors import BadInput, summary
from sweeper.hook import OBSTACLE, TRAINING, RealRun
from sweeper.loops.trainer.refusals import refuse_deepspeed
from sweeper.options.setup import Setup
from sweeper.records import Winner, files, group_of
from sweeper.records.trainings import Training, Tuning
from sweeper.runtime.process import before_import, share_caches

if TYPE_CHECKING:
    from sweeper.loops.watched.discovery import Sighting
    from sweeper.loops.watched.watcher import Listener, Watcher

HAS_MIXIN = "the script applies a winner itself, through sweeper's mixin. Use it or this command, not both"


@dataclass
class RealRunTakeover:
    plan: Winner | Tuning
    order: RealRun
    watcher: "Watcher" = field(init=False)

    def after_torch(self) -> None:
        from sweeper.loops.watched.watcher import Watcher

        self.watcher = Watcher(self._begin)
        if isinstance(self.plan, Winner):
            prepare_process(self.plan.setup)
        else:
            share_caches()

    def before_arguments(self, args: Any) -> None:
        with _exiting():
            refuse_deepspeed(args)

    def before_init(self, trainer: Any, args: Any) -> None:
        from sweeper.loops.trainer.mixin import WinnerMixin

        with _exiting():
            if isinstance(trainer, WinnerMixin):
                raise BadInput(f"`sweeper run` cannot go on: {HAS_MIXIN}.")

    def train(self, trainer: Any, own_train: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        from sweeper.loops.trainer.run import Run
        from sweeper.loops.trainer.tuning import TuningRun

        is_main = trainer.is_world_process_zero()
        run: Run
        if isinstance(self.plan, Tuning):
            run = TuningRun(trainer, self.plan, self.order.strict, self._new_note(is_main))
        else:
            run = Run(trainer, self.plan, self.order.strict, note=self._new_note(is_main))
        self._introduce(is_main)
        self.watcher.end_training()
        with _exiting(), self.watcher.suspended(), run.attached():
            return own_train(*args, **keywords)

    def _begin(self, sighting: "Sighting") -> "Listener | None":
        try:  # the script itself may have no use for transformers
            from sweeper.loops.watched import run
            from sweeper.runtime import ranks
        except ImportError as error:
            cause = f"a library that sweeper needs cannot be imported ({summary(error)})"
            print(f"sweeper: the script runs as it is written, since {cause}.", file=sys.stderr)
            self.order.note(OBSTACLE, cause)
            if self.order.strict:
                raise SystemExit(2) from None
            return None
        with _exiting():
            listener = run.begin(self.watcher, sighting, self.plan, self.order.strict, self._new_note(not ranks.own()))
        self._introduce(bool(listener) and not ranks.own())
        return listener

    def _new_note(self, is_main: bool) -> Callable[[Training], None]:
        name = f"{TRAINING}{time.time_ns()}"
        process = os.getpid()  # a data loader's worker may collect its copy of a run

        def note(training: Training) -> None:
            if is_main and os.getpid() == process:
                self.order.note(name, files.to_json(training))

        return note

    def _introduce(self, is_main: bool) -> None:
        if is_main and isinstance(self.plan, Winner):
            print(f"sweeper: training with {_described(self.plan)}", file=sys.stderr)


def _described(winner: Winner) -> str:
    """Its options, less those that are off. `checkpointing=none` stays, since it overrules the script."""
    off = {f"{group}=none" for group in map(group_of, winner.overrides) if group != "checkpointing"}
    words = [word for word in winner.overrides if word not in {*off, "trainer=loop"}]
    if winner.asks_for_precision:
        return shlex.join(words)
    others = [word for word in words if group_of(word) != "precision"]
    return f"{shlex.join(others)}, in the script's own precision"


@contextmanager
def _exiting() -> Iterator[None]:
    """End the script as any of our commands ends on bad input. It knows nothing of our errors, and might catch them."""
    try:
        yield
    except BadInput as error:
        print(f"sweeper: Error: {error}", file=sys.stderr)
        raise SystemExit(2) from None


def prepare_process(setup: Setup) -> None:
    """What a setup needs before transformers is imported."""
    share_caches()  # so the real run finds the kernels that the cells compiled
    before_import(setup)


def takeover(order: RealRun) -> RealRunTakeover:
    kind: Any = Tuning if order.tunes else Winner
    return RealRunTakeover(msgspec.json.decode(order.plan, type=kind), order)

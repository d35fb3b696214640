"""`sweeper run`, inside the user's command: each trainer gets the mixin as it starts to train."""

import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakSet

from sweeper.errors import BadInput
from sweeper.hook import RealRun
from sweeper.integrations.refusals import refuse_deepspeed
from sweeper.integrations.winner import load_winner
from sweeper.options.setup import Setup
from sweeper.records import Winner
from sweeper.worker.process import before_import, share_caches

HAS_MIXIN = "the script applies a winner itself, through sweeper's mixin. Use it or this command, not both"


@dataclass
class RealRunTakeover:
    winner: Winner
    strict: bool
    adopted: WeakSet[Any]

    def after_torch(self) -> None:
        prepare_process(self.winner.setup)

    def before_arguments(self, args: Any) -> None:
        with _exiting():
            refuse_deepspeed(args)

    def before_init(self, trainer: Any, args: Any) -> None:
        from sweeper.integrations.mixin import WinnerMixin, hand_over

        with _exiting():
            if isinstance(trainer, WinnerMixin):
                raise BadInput(f"`sweeper run` cannot go on: {HAS_MIXIN}.")
        hand_over(args, self.winner)

    def train(self, trainer: Any, own_train: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        from sweeper.integrations.mixin import adopt

        if trainer in self.adopted:  # so this call has come through the mixin's own `train`
            return own_train(*args, **keywords)
        if trainer.is_world_process_zero():
            print(f"sweeper: training with {shlex.join(self.winner.overrides)}", file=sys.stderr)
        with _exiting():
            adopt(trainer, self.winner, self.strict)
            self.adopted.add(trainer)
            with trainer.dispatching():
                return own_train(*args, **keywords)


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
    os.environ["ACCELERATE_DYNAMO_BACKEND"] = "no"  # `accelerate launch` asks for compilation through this
    share_caches()  # so the real run finds the kernels that the cells compiled
    before_import(setup)


@cache
def takeover(order: RealRun) -> RealRunTakeover:
    return RealRunTakeover(load_winner(order.winner), order.strict, WeakSet())

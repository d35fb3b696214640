"""`sweeper run`, inside the user's command: each trainer gets the mixin as it starts to train."""

import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakSet

from sweeper.errors import BadInput
from sweeper.hook import RealRun
from sweeper.integrations.winner import load_winner
from sweeper.records import Winner

HAS_MIXIN = "the script applies a winner itself, through sweeper's mixin. Use it or this command, not both"


@dataclass
class RealRunTakeover:
    winner: Winner
    strict: bool
    adopted: WeakSet[Any]

    def after_torch(self) -> None:
        for option in self.winner.setup.options.values():
            option.before_import()

    def before_init(self, trainer: Any, args: Any) -> None:
        from sweeper.integrations.mixin import WinnerMixin, hand_over

        if isinstance(trainer, WinnerMixin):
            raise BadInput(f"`sweeper run` cannot go on: {HAS_MIXIN}.")
        hand_over(args, self.winner)

    def train(self, trainer: Any, own_train: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        from sweeper.integrations.mixin import adopt

        if trainer in self.adopted:  # so this call has come through the mixin's own `train`
            return own_train(*args, **keywords)
        if trainer.is_world_process_zero():
            print(f"sweeper: training with {shlex.join(self.winner.overrides)}", file=sys.stderr)
        adopt(trainer, self.winner, self.strict)
        self.adopted.add(trainer)
        with trainer.dispatching():
            return own_train(*args, **keywords)


@cache
def takeover(order: RealRun) -> RealRunTakeover:
    return RealRunTakeover(load_winner(order.winner), order.strict, WeakSet())

"""A winner, for transformers' Trainer and its subclasses, such as TRL's."""

from typing import Any

from transformers import Trainer

from sweeper import versions
from sweeper.errors import BadInput
from sweeper.loops.applied import Applied
from sweeper.loops.trainer.refusals import refuse_deepspeed, refuse_layout
from sweeper.loops.trainer.run import Run
from sweeper.loops.trainer.steps import models_of
from sweeper.records.winners import WinnerOrPath, load_winner
from sweeper.shadow.patching import require_patchable


class WinnerMixin(Trainer):
    """List it before the trainer's class, and pass `winner=`.

    The trainer owns the maths, and outside its training steps the model is as it would be without the mixin. Options
    that would change a step are left out: see `applied.left_out`. With `strict`, that is an error.
    """

    winner: Any = None
    strict = False

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        *more: Any,
        winner: WinnerOrPath | None = None,
        strict: bool | None = None,
        **options: Any,
    ) -> None:
        versions.require_supported()
        given = winner or self.winner
        if not given:
            raise BadInput("A trainer with the mixin needs winner=, the path of a winner.yaml.")
        self.winner = load_winner(given)
        if strict is not None:
            self.strict = strict
        if self.winner.workload.own_task:
            raise BadInput(f"This winner trains {self.winner.workload.own_task}, which no Trainer can take.")
        for each in (args, *more):  # by position, DPOTrainer takes its reference model second
            if hasattr(each, "output_dir"):
                refuse_deepspeed(each)
        if more:
            super().__init__(model, args, *more, **options)
        else:
            super().__init__(model=model, args=args, **options)
        refuse_layout(self)
        for each in models_of(self):
            require_patchable(each, self.winner.setup)
        self.applied = Applied(self.winner.setup, self.args.device)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with Run(self, self.winner, self.strict).attached():
            return super().train(*args, **kwargs)


def with_winner(trainer: type[Trainer], winner: WinnerOrPath, strict: bool = False) -> type[Any]:
    """The trainer's class, with the mixin and this winner."""
    return type(trainer.__name__, (WinnerMixin, trainer), {"winner": winner, "strict": strict})

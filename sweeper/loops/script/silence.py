"""Keeping a cell's trainer from leaving a trace: no checkpoint, log, evaluation, tracker run or Hub push."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import transformers.trainer
from transformers.trainer_callback import CallbackHandler

WRITERS = ("log", "save_model", "save_state", "save_metrics", "create_model_card", "init_hf_repo", "push_to_hub")


class SilentCallbacks(CallbackHandler):
    """Keeps the callbacks, and calls none. It is they that ask for logs, evaluations and checkpoints."""

    def call_event(self, event: str, args: Any, state: Any, control: Any, **_: Any) -> Any:
        return control


def silence(trainer: Any, args: Any, scratch: str) -> None:
    """Call before `Trainer.__init__`, which makes the output folder and the Hub repository."""
    transformers.trainer.CallbackHandler = SilentCallbacks
    args.output_dir = str(Path(scratch, "output"))
    args.report_to = []
    args.push_to_hub = False
    args.eval_on_start = False
    for name in WRITERS:  # a script may call them before it trains
        setattr(trainer, name, lambda *_, **__: None)
    trainer.evaluate = lambda *_, **__: defaultdict(lambda: math.nan)  # so that it can still print any metric


def users_callbacks(trainer: Any) -> list[str]:
    """The names of the callbacks that do not come with transformers."""
    kinds = map(type, trainer.callback_handler.callbacks)
    return [kind.__name__ for kind in kinds if not kind.__module__.startswith("transformers.")]

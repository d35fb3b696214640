"""trainer: whether sweeper's own loop, transformers' Trainer or TRL's SFTTrainer runs each micro-batch.

The examples, the clipping and the optimizer stay ours, so that a stock trainer's cell goes through the same checks.
"""

import tempfile
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial
from importlib.util import find_spec
from typing import Any

from sweeper.config import Lengths, Workload
from sweeper.errors import Unsupported, install_advice
from sweeper.options.base import Change, Context, Depth, Destination, Export, Option, Target
from sweeper.options.view import SetupView

DUMMY_DATA = [{"input_ids": [0, 1], "labels": [0, 1]}]
TrainerKind = StrEnum("TrainerKind", "loop stock sft script")  # the last is a tuned command, as it is written


@dataclass
class Trainer(Option):
    depth = Depth.job
    export_covers = ("kind",)

    kind: TrainerKind = TrainerKind.loop

    @property
    def active(self) -> bool:
        return self.kind is not TrainerKind.loop

    def require_support(self, context: Context) -> None:
        if self.kind is TrainerKind.script:
            raise Unsupported("only `sweeper tune` has a script to run")
        if self.active:
            context.require_causal_lm("a trainer")
        if self.kind is TrainerKind.sft and context.in_cell and not find_spec("trl"):
            raise Unsupported(f"SFTTrainer needs the package trl. {install_advice('trl')}")

    def export(self, to: Destination) -> Export:
        measured_in = {TrainerKind.stock: "trainer", TrainerKind.sft: "trl"}.get(self.kind, to.trainer)
        return Export(
            gap=None if measured_in == to.trainer else f"It was measured in another trainer: --to {measured_in}."
        )

    def options_left(self, setup: SetupView) -> dict[str, Option]:
        """The options that a cell applies itself. A stock trainer applies Liger and checkpointing."""
        if not self.active:
            return dict(setup.options)
        options = {**setup.options, "kernels": replace(setup.kernels, liger=[])}
        return {group: option for group, option in options.items() if group != "checkpointing"}

    def install(self, target: Target, change: Change) -> None:
        from sweeper.models import liger
        from sweeper.models.edits import Edits, shared_objects
        from sweeper.models.structure import checkpoints_itself

        setup = copy(target.setup)
        setup.plugins = {}
        to = Destination("trl" if self.kind is TrainerKind.sft else "trainer", setup, Workload(), Lengths(2, 2))
        arguments = dict(item for option in setup.options.values() for item in option.export(to).settings.items())
        arguments |= {"use_cpu": target.device.type == "cpu", "report_to": "none", "disable_tqdm": True}
        with Edits(shared_objects(target.model)) as shared, tempfile.TemporaryDirectory() as folder:
            change.on_undo(shared.revert)  # its Liger patches the whole process
            trainer = self._start(target.model, arguments | {"output_dir": folder})
        target.external_loss = partial(_training_step, trainer)
        if target.scaler.is_enabled():
            if not trainer.accelerator.scaler:
                raise Unsupported("Trainer scales an fp16 loss only on a GPU")
            target.scaler = trainer.accelerator.scaler
        if setup.kernels.liger:
            change.proofs.append(liger.prove(target.model, setup.kernels.liger))
        checkpointing = "with" if checkpoints_itself(target.model) else "without"
        change.proofs.append(f"trainer: {type(trainer).__name__} ran each micro-batch, {checkpointing} checkpointing")

    def _start(self, model: Any, arguments: dict[str, Any]) -> Any:
        """Run a trainer up to its first batch: by then it has applied Liger, checkpointing and autocast."""
        import transformers

        if self.kind is TrainerKind.stock:
            trainer = transformers.Trainer(model, transformers.TrainingArguments(**arguments), train_dataset=DUMMY_DATA)
        else:
            from datasets import Dataset
            from trl import SFTConfig, SFTTrainer

            from sweeper.models.byte_tokenizer import byte_tokenizer

            config = SFTConfig(router_aux_loss_coef=0.0, **arguments)  # a balancing loss would depend on the split
            data = Dataset.from_list(DUMMY_DATA)
            trainer = SFTTrainer(model, config, train_dataset=data, processing_class=byte_tokenizer())
        trainer.get_batch_samples = _stop
        with suppress(_Started):
            trainer.train()
        trainer.current_gradient_accumulation_steps = 1
        return trainer


class _Started(Exception):
    pass


def _stop(*_: Any, **__: Any) -> None:
    raise _Started


def _training_step(trainer: Any, inputs: dict[str, Any], step_labels: int) -> Any:
    """The trainer's own forward and backward pass, under its own autocast. Returns the detached loss."""
    import torch

    with torch.autocast(trainer.args.device.type, enabled=False):
        return trainer.training_step(trainer.model_wrapped, inputs, step_labels)

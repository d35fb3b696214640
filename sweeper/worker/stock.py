"""trainer=stock and trainer=sft: the real trainer sets the model up and runs each micro-batch.

The steps' examples, the clipping and the optimizer stay ours, so that the cell goes through the same checks.
"""

import tempfile
from contextlib import suppress
from dataclasses import replace
from typing import Any

from transformers import Trainer, TrainerCallback, TrainingArguments

from sweeper.config.workload import Optimizer
from sweeper.data.byte_tokenizer import byte_tokenizer
from sweeper.errors import Unsupported
from sweeper.records.arguments import training_arguments
from sweeper.records.config.setup import Checkpointing, CheckpointMode, Setup, TrainerKind
from sweeper.setups import kernels, loss
from sweeper.setups.language import CausalLM
from sweeper.setups.layers import checkpoints_itself
from sweeper.setups.recipe import Recipe
from sweeper.worker.training import MicroBatch, Training
from sweeper.workloads.task import Loss

ANY_DATA = [{"input_ids": [0, 1], "labels": [0, 1]}]


def our_part(setup: Setup) -> Setup:
    """Less what the trainer applies itself."""
    return replace(setup, kernels=replace(setup.kernels, liger=[]), checkpointing=Checkpointing(CheckpointMode.none))


class StockTraining(Training):
    def __init__(self, recipe: Recipe, settings: Optimizer, setup: Setup) -> None:
        super().__init__(recipe, settings)
        arguments = training_arguments(setup, for_trl=setup.trainer.kind is TrainerKind.sft)
        arguments |= {"use_cpu": recipe.device.type == "cpu", "report_to": "none"}
        with tempfile.TemporaryDirectory() as folder, suppress(_Ready):
            self.trainer = _make(setup.trainer.kind, recipe.model, arguments | {"output_dir": folder})
            self.trainer.train()  # this is where it applies Liger, checkpointing and autocast
        self.trainer.current_gradient_accumulation_steps = 1
        if self.scaler.is_enabled():
            if not self.trainer.accelerator.scaler:
                raise Unsupported("Trainer scales an fp16 loss only on a GPU")
            self.scaler = self.trainer.accelerator.scaler
        if setup.kernels.liger:
            recipe.proofs.append(kernels.prove_liger(recipe.model, setup.kernels.liger))
        checkpointing = "with" if checkpoints_itself(recipe.model) else "without"
        recipe.proofs.append(
            f"trainer: {type(self.trainer).__name__} ran each micro-batch, {checkpointing} checkpointing"
        )

    def _backward(self, batch: MicroBatch, terms: int, detailed: bool, last: bool) -> Loss:
        task = self.recipe.task
        assert isinstance(task, CausalLM)
        self.recipe.checkpointer.begin(self.recipe.tokens(batch))

        def step(inputs: dict[str, Any]) -> Any:
            return self.trainer.training_step(self.trainer.model_wrapped, inputs, terms)

        return loss.of_others(step, task.head, task.lay_out(batch), detailed, self.recipe.autocast())


class _Ready(Exception):
    pass


class _StopWhenReady(TrainerCallback):
    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        raise _Ready


def _make(kind: TrainerKind, model: Any, arguments: dict[str, Any]) -> Any:
    shared = {"model": model, "callbacks": [_StopWhenReady]}
    if kind is TrainerKind.stock:
        return Trainer(args=TrainingArguments(disable_tqdm=True, **arguments), train_dataset=ANY_DATA, **shared)
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    # No balancing loss, which depends on the split.
    config = SFTConfig(disable_tqdm=True, router_aux_loss_coef=0.0, **arguments)
    return SFTTrainer(
        args=config, train_dataset=Dataset.from_list(ANY_DATA), processing_class=byte_tokenizer(), **shared
    )

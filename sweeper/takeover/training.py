"""A user's trainer as a cell's `Training`, so that the same code checks, times and re-times it."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar
from unittest.mock import patch

import torch
from accelerate.utils import send_to_device
from transformers import GenerationMixin

from sweeper.errors import Unsupported
from sweeper.integrations import step
from sweeper.integrations.batches import NotUnderstood, collated_like
from sweeper.integrations.mixin import WinnerMixin
from sweeper.integrations.run import models_of
from sweeper.kernels.shards import local
from sweeper.records import Example
from sweeper.takeover import ranks
from sweeper.takeover.batches import Batch
from sweeper.worker.origins import Origins
from sweeper.worker.training import DummyBatch, StepMetrics, Training, terms_of, trainable
from sweeper.workloads.task import Loss

T = TypeVar("T")

GENERATES = (
    "its trainer generates text during its step, as GRPO does. What is sampled changes with the setup, "
    "so no two steps could be compared"
)


@dataclass
class Epoch:
    """The trainer's own `_run_epoch`, and the arguments that its loop was about to call it with."""

    run: Callable[..., None]
    arguments: dict[str, Any]

    @property
    def loader(self) -> Any:
        return self.arguments["train_dataloader"]


class TrainerTraining(Training):
    """Its examples are the trainer's batches. A step of them is never split here, since the trainer does that."""

    def __init__(self, trainer: Any, epoch: Epoch) -> None:
        self.trainer, self.epoch = trainer, epoch
        self.run = trainer._run if isinstance(trainer, WinnerMixin) else None
        self.applied, self.weights = trainer.applied._live, trainable(trainer.model)
        self.origins, self.optimizers = Origins.unchanged(self.weights), [trainer.optimizer.optimizer]
        self.scaler = trainer.accelerator.scaler or torch.amp.GradScaler(self.applied.device.type, enabled=False)
        self.is_main_rank, self._unscaled = not ranks.own(), False
        self.around_backward: Callable[[], AbstractContextManager[Any]] = nullcontext
        self.may_split = False  # for lack of memory, a batch over the budget may go one example at a time
        self.startup_check_s = self.backward_s = 0.0  # the second is of the last `each_backward`
        for name in ("generate", "generate_batch"):
            setattr(GenerationMixin, name, _refuse_generation)

    @property
    def our_step(self) -> bool:
        return bool(self.run and self.run.our_step)

    def step(self, examples: list[Batch]) -> StepMetrics:
        """One optimizer step, through the trainer's own loop."""
        trainer, norms = self.trainer, []
        if trainer.state.global_step + 1 >= trainer.state.max_steps:  # some schedules refuse to go past their end
            trainer.lr_scheduler.step = lambda *_: None
        trainer._tr_loss = torch.zeros_like(trainer._tr_loss)
        trainer._maybe_log_save_evaluate = lambda _, grad_norm, *__, **___: norms.append(grad_norm)
        one_step = {"steps_in_epoch": len(examples), "num_update_steps_per_epoch": 1}
        with patch.object(trainer.args, "gradient_accumulation_steps", len(examples)):
            self.epoch.run(**self.epoch.arguments | one_step | {"train_dataloader": self._inputs(examples)})
        norm = torch.as_tensor(0.0 if norms[0] is None else norms[0])
        return StepMetrics(trainer.accelerator.reduce(trainer._tr_loss, "mean"), norm)

    def split(self, examples: list[Batch], fill: bool = False) -> list[list[Batch]]:
        """Each rank has its own inputs in these batches, whose terms must be counted only once."""
        return [examples if self.is_main_rank else DummyBatch(examples)]

    def gather(self, value: T) -> list[T]:
        return ranks.gather(value)

    def computed_tokens(self, examples: list[Batch]) -> int:
        if self.our_step and (found := self.examples_in(examples)):
            return sum(map(self.applied.tokens, self.applied.split(found)))
        packed = self.applied.setup.packed and "batching" in self.applied.changes
        return sum(len(batch) if packed else batch.padded for batch in examples) // ranks.count()

    def traced_layers(self, examples: list[Batch]) -> list[torch.nn.Module]:
        return []  # a hook would make the mixin hand the step back to the trainer

    def all_weights(self) -> list[torch.Tensor]:
        return [local(weight) for model in models_of(self.trainer) for weight in model.parameters()]

    def examples_in(self, batches: list[Batch]) -> list[Example]:
        """The examples of batches of token ids and next-token labels. Empty for any other batches."""
        with suppress(NotUnderstood):
            return step.labelled(step.read([batch.inputs for batch in batches], self.trainer.model))
        return []

    def each_backward(
        self, batches: list[list[Batch]], terms: int, detailed: bool = False, before: Callable[..., object] = len
    ) -> Iterator[tuple[list[Batch], Loss]]:
        """The trainer's forward and backward passes over one step, as the first of its run, and with no update."""
        trainer, (whole,) = self.trainer, batches
        parts = [part for batch in whole for part in self._fitting(batch)]
        samples, labels = trainer.get_batch_samples(self._inputs(parts), len(parts), trainer.args.device)
        trainer.current_gradient_accumulation_steps, trainer.state.global_step = len(samples), 0
        loss, began = torch.zeros((), device=trainer.args.device), time.monotonic()
        # accelerate divides each loss by this, and Trainer keeps it at one.
        divided = patch.dict(trainer.accelerator.gradient_state.plugin_kwargs, num_steps=terms // terms_of(whole))
        with divided, self.around_backward():
            for index, sample in enumerate(samples):
                trainer.accelerator.gradient_state._set_sync_gradients(index == len(samples) - 1)
                with nullcontext() if self.run else self.applied.batch_of(1):
                    loss += trainer.training_step(self.epoch.arguments["model"], sample, labels)
        loss = loss.cpu() / ranks.count()  # which waits for the device
        self.backward_s = time.monotonic() - began
        yield whole, Loss(loss, None)
        self._unscale()

    def _inputs(self, batches: list[Batch]) -> Iterator[Any]:
        """Copies, since a step may change its inputs, and on the device to which the loader would have sent them."""
        device = getattr(self.epoch.loader, "device", None)
        for batch in batches:
            yield send_to_device(deepcopy(batch.inputs), device) if device else deepcopy(batch.inputs)

    def _fitting(self, batch: Batch) -> list[Batch]:
        too_large = self.may_split and batch.padded > self.applied.budget
        examples = self.examples_in([batch]) if too_large else []
        return [Batch.of(collated_like(batch.inputs, [example])) for example in examples] or [batch]


def _refuse_generation(*_: Any, **__: Any) -> NoReturn:
    raise Unsupported(GENERATES)

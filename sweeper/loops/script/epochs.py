"""Taking a trainer over as it is about to run its first epoch, and running single optimizer steps of it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch import Tensor

from sweeper.loops.trainer.wrapping import wrapped


@dataclass
class Epoch:
    """The loop of transformers 4 is one function, which cannot be entered for a step. So its step is written out."""

    trainer: Any
    model: Any  # as it has been prepared, with the wrappers of DDP and the like
    loader: Any

    def step(self, batches: Iterator[Any], count: int) -> tuple[Tensor, Tensor | None]:
        """One optimizer step. Returns this rank's loss, and the gradient's norm if the trainer takes it."""
        trainer = self.trainer
        accelerator = self.trainer.accelerator
        samples, labels = trainer.get_batch_samples(batches, count, trainer.args.device)
        trainer.current_gradient_accumulation_steps = count
        loss = torch.zeros((), device=trainer.args.device)
        for sample in samples:
            is_last = sample is samples[-1]
            accelerator.gradient_state._set_sync_gradients(is_last)
            with nullcontext() if is_last else accelerator.no_sync(self.model):
                loss += trainer.training_step(self.model, sample, labels)
            trainer.floating_point_ops(sample)
        norm = None
        if trainer.args.max_grad_norm:
            norm = accelerator.clip_grad_norm_(self.model.parameters(), trainer.args.max_grad_norm)
        trainer.optimizer.step()
        trainer.lr_scheduler.step()
        self.model.zero_grad()
        trainer.state.global_step += 1
        return loss, norm


@dataclass
class OwnEpoch(Epoch):
    """The trainer's own `_run_epoch`, and the arguments that its loop was about to call it with."""

    run: Callable[..., None]
    arguments: dict[str, Any]

    def step(self, batches: Iterator[Any], count: int) -> tuple[Tensor, Tensor | None]:
        trainer = self.trainer
        norms = []
        trainer._tr_loss = torch.zeros_like(trainer._tr_loss)
        trainer._maybe_log_save_evaluate = lambda _, grad_norm, *__, **___: norms.append(grad_norm)
        one_step = {"train_dataloader": batches, "steps_in_epoch": count, "num_update_steps_per_epoch": 1}
        with patch.object(trainer.args, "gradient_accumulation_steps", count):
            self.run(**self.arguments | one_step)
        return trainer._tr_loss, norms[0]


def taken_over(trainer: Any, serve: Callable[[Epoch], NoReturn]) -> AbstractContextManager[None]:
    """In this block, `train()` calls `serve` in place of its first epoch."""

    def run_epoch(own: Callable[..., None], **arguments: Any) -> NoReturn:
        serve(OwnEpoch(trainer, arguments["model"], arguments["train_dataloader"], own, arguments))

    def on_epoch_begin(*_: Any) -> NoReturn:
        serve(Epoch(trainer, trainer.model_wrapped, trainer.callback_handler.train_dataloader))

    if hasattr(trainer, "_run_epoch"):
        return wrapped(trainer, "_run_epoch", run_epoch)
    return wrapped(trainer.callback_handler, "on_epoch_begin", on_epoch_begin)

"""A winner, for transformers' Trainer and TRL's SFTTrainer."""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from accelerate.data_loader import DataLoaderShard
from transformers import Trainer

from sweeper.errors import BadInput
from sweeper.integrations.api import WinnerOrPath, apply, load_winner
from sweeper.records import Winner
from sweeper.workloads.applied import backward_on_this_thread

UNDERSTOOD = {"input_ids", "labels", "attention_mask", "position_ids", "length", "seq_idx", "token_type_ids"}
BOUNDARIES = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}  # position_ids say the same


class WinnerMixin(Trainer):
    """List it before the trainer's class, and pass `winner=`.

    The trainer still decides which examples make a step. They are collected over its accumulation, and only then
    split into the winner's micro-batches, so its batch size no longer bears on speed or memory.
    """

    winner: WinnerOrPath | None = None

    def __init__(self, model: Any, args: Any, *more: Any, winner: WinnerOrPath | None = None, **options: Any) -> None:
        if not (given := winner or self.winner):
            raise BadInput("A trainer with the mixin needs winner=, the path of a winner.yaml.")
        self.winner = load_winner(given)
        _hand_over(args, self.winner)
        super().__init__(model, args, *more, **options)
        if reason := self._cannot_keep():
            raise BadInput(f"The mixin computes a plain cross entropy itself, so it cannot keep {reason}.")
        self.applied = apply(self.model, self.winner)
        self._step: list[dict[str, torch.Tensor]] = []

    def get_train_dataloader(self) -> Any:
        """Batches stay on the host, where they are split. Fetching them back would wait for the last step's end."""
        loader = super().get_train_dataloader()
        if isinstance(loader, DataLoaderShard):  # the other kind broadcasts its batches from the device
            loader.device = None
        return loader

    def get_batch_samples(self, batches: Iterator[Any], count: int, *_: Any) -> tuple[list[Any], None]:
        """Without counting their labels, which `training_step` does."""
        self._step = []  # a callback may have stopped the last step halfway
        return list(islice(batches, count)), None

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> torch.Tensor:
        self._step += _examples(inputs)
        total = torch.zeros((), device=self.args.device)
        if not self.accelerator.sync_gradients:
            return total
        if not model.training:
            model.train()
        batches, self._step = self.applied.split(self._step), []
        processes = self.accelerator.num_processes
        if processes > 1:
            labels = self.accelerator.reduce(total + (batches[0].step_labels if batches else 0)).item()
            for batch in batches:
                batch.step_labels = int(labels)
        for batch in batches:
            with backward_on_this_thread():
                self.accelerator.backward(share := self.applied.loss(batch))
            total += share.detach()
        if processes > 1:  # the loss does not go through DDP's forward pass, so DDP exchanges nothing
            _add_up_gradients(self.model)
        return total * processes  # the trainer logs the mean over processes

    def prediction_step(self, *arguments: Any, **options: Any) -> Any:
        with self.applied.autocast():
            return super().prediction_step(*arguments, **options)

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        """As Trainer's, which counts the weights again for every batch."""
        return 6 * inputs["input_ids"].numel() * self._weights

    @cached_property
    def _weights(self) -> int:
        return self.model.num_parameters(exclude_embeddings=True)

    def _cannot_keep(self) -> str | None:
        own_loss = type(self).compute_loss.__module__.partition(".")[0] not in ("transformers", "trl")
        routers = getattr(self, "aux_loss_enabled", False) or getattr(self.model.config, "output_router_logits", False)
        asked = {
            "a loss of your own": own_loss or self.compute_loss_func or getattr(self.args, "loss_type", "") == "dft",
            "label smoothing": self.args.label_smoothing_factor,
            "a router's balancing loss; set router_aux_loss_coef=0 and output_router_logits=False": routers,
            "model_init, FSDP or DeepSpeed": self.model_init or self.is_fsdp_enabled or self.is_deepspeed_enabled,
            "DataParallel; show the process one GPU, or start it with torchrun": self.args.n_gpu > 1,
        }
        return next((what for what, wanted in asked.items() if wanted), None)


def with_winner(trainer: type[Trainer], winner: WinnerOrPath) -> type[Any]:
    """The trainer's class, with the mixin and this winner."""
    return type(trainer.__name__, (WinnerMixin, trainer), {"winner": winner})


def _hand_over(args: Any, winner: Winner) -> None:
    """The winner decides these, whatever the arguments said."""
    for name, value in winner.setup.precision.training_arguments.items():
        setattr(args, name, value)
    args.mixed_precision = "bf16" if args.bf16 else "fp16" if args.fp16 else "no"
    args.gradient_checkpointing = args.activation_checkpointing = args.use_liger_kernel = args.torch_compile = False
    args.torch_compile_backend = args.torch_compile_mode = None
    args.logging_nan_inf_filter = False  # it reads each loss, so the GPU would idle through the rest of Trainer's step


def _examples(inputs: dict[str, Any]) -> Iterator[dict[str, torch.Tensor]]:
    """Undo the collator's padding, or its packing."""
    if extra := inputs.keys() - UNDERSTOOD - BOUNDARIES:
        raise BadInput(f"The winner trains on token ids and labels, and would drop the batch's {min(extra)}.")
    if "labels" not in inputs:
        raise BadInput("The batch has no labels.")
    ids, labels = inputs["input_ids"].cpu(), inputs["labels"].cpu()
    real = inputs.get("attention_mask", torch.ones_like(ids)).cpu() != 0
    positions = inputs.get("position_ids", torch.ones_like(ids)).cpu()
    for row in range(len(ids)):
        starts = (positions[row][real[row]] == 0).nonzero().flatten().tolist()
        parts = (tensor[row][real[row]].tensor_split(starts) for tensor in (ids, labels))
        yield from ({"input_ids": own_ids, "labels": own_labels} for own_ids, own_labels in zip(*parts, strict=True))


def _add_up_gradients(model: torch.nn.Module) -> None:
    works = []
    for weight in model.parameters():
        if weight.requires_grad:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            works.append(dist.all_reduce(weight.grad, async_op=True))
    for work in works:
        work.wait()

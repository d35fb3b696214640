"""A winner, for transformers' Trainer and its subclasses, such as TRL's."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from accelerate.data_loader import DataLoaderShard
from transformers import Trainer
from transformers.training_args import OptimizerNames

from sweeper.errors import BadInput
from sweeper.integrations import step
from sweeper.integrations.model import unwrapped
from sweeper.integrations.refusals import refuse_deepspeed, refuse_layout
from sweeper.integrations.run import Run, models_of
from sweeper.integrations.winner import WinnerOrPath, load_winner
from sweeper.models.structure import drop_hub_kernels
from sweeper.models.traversal import quick_parameters
from sweeper.options.kernels import Kernels
from sweeper.records import Winner


class WinnerMixin(Trainer):
    """List it before the trainer's class, and pass `winner=`.

    The trainer owns the maths. Before the first step, the winner's options are compared with the trainer's own step,
    and those that would change it are left out: see `applied.left_out`. With `strict`, that is an error.
    """

    winner: Any = None
    strict = False
    training_step: Any
    _target_facts: Any = None  # fields of `Target`, which a cell sets

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        *more: Any,
        winner: WinnerOrPath | None = None,
        strict: bool | None = None,
        **options: Any,
    ) -> None:
        if not (given := winner or self.winner):
            raise BadInput("A trainer with the mixin needs winner=, the path of a winner.yaml.")
        self.winner, self.strict = load_winner(given), self.strict if strict is None else strict
        # By position, DPOTrainer takes its reference model second.
        arguments = next((each for each in (args, *more) if hasattr(each, "output_dir")), None)
        if arguments is None:
            raise BadInput("A trainer with the mixin needs args=, its TrainingArguments.")
        refuse_deepspeed(arguments)
        hand_over(arguments, self.winner)
        if more:
            super().__init__(model, args, *more, **options)
        else:
            super().__init__(model=model, args=args, **options)
        self._apply_winner()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with self.dispatching():
            return super().train(*args, **kwargs)

    def _apply_winner(self) -> None:
        refuse_layout(self)
        self._run = Run(self)
        self.applied = self._run.applied

    @contextmanager
    def dispatching(self) -> Iterator[None]:
        """Take the place of `training_step` in this block, whichever class or attribute defines that."""
        before, self._run.started = vars(self).get("training_step"), False
        self._run.own_step = self.training_step
        self.training_step = partial(_dispatch, self)
        try:
            yield
        finally:
            del self.training_step
            if before:
                self.training_step = before

    def call_model_init(self, *args: Any, **kwargs: Any) -> Any:
        model = super().call_model_init(*args, **kwargs)
        if "_run" in vars(self):  # `train` builds the model anew
            self.model = model.to(self.args.device) if self.place_model_on_device else model
            own_step, self._run = self._run.own_step, Run(self)
            self.applied, self._run.own_step = self._run.applied, own_step
        return model

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = super().create_optimizer(*args, **kwargs)
        self._run.on_new_optimizer()
        return optimizer

    def get_train_dataloader(self) -> Any:
        """Batches stay on the host, where our step splits them. Fetching them back would wait for the GPU."""
        loader = super().get_train_dataloader()
        if isinstance(loader, DataLoaderShard) and not step.why_own_step(self):  # the other kind broadcasts from a GPU
            loader.device = None
        return loader

    def get_batch_samples(self, batches: Iterator[Any], count: int, device: Any) -> tuple[list[Any], Any]:
        on_host = self._run.our_step and self.accelerator.num_processes == 1  # copying the count would wait too
        self._run.fetched, labels = super().get_batch_samples(batches, count, "cpu" if on_host else device)
        return self._run.fetched, labels

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        with quick_parameters(self.model):  # it lists them twice in each step, which is a quarter of a short one
            return super()._inner_training_loop(*args, **kwargs)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.applied.autocast():
            return super().prediction_step(*args, **kwargs)

    def log(self, *args: Any, **kwargs: Any) -> None:
        if self._run.metrics and self.model.training:
            self._run.metrics.flush()
        super().log(*args, **kwargs)

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        """Trainer's figure, without counting the weights again for every batch."""
        if not self._run.our_step:
            return super().floating_point_ops(inputs)
        return 6 * inputs["input_ids"].numel() * self._weights

    @cached_property
    def _weights(self) -> int:
        return self.model.num_parameters(exclude_embeddings=True)


def with_winner(trainer: type[Trainer], winner: WinnerOrPath, strict: bool = False) -> type[Any]:
    """The trainer's class, with the mixin and this winner."""
    return type(trainer.__name__, (WinnerMixin, trainer), {"winner": winner, "strict": strict})


def adopt(trainer: Any, winner: Winner, strict: bool = False, **target_facts: bool) -> None:
    """Give the mixin to a trainer that is already built, from arguments that went through `hand_over`."""
    trainer.__class__ = with_winner(type(trainer), winner, strict)
    trainer._target_facts = target_facts
    for model in models_of(trainer):  # the winner decides the kernels
        drop_hub_kernels(unwrapped(model))
    trainer._apply_winner()


def _dispatch(trainer: WinnerMixin, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
    return trainer._run.training_step(model, inputs, num_items_in_batch)


def hand_over(args: Any, winner: Winner) -> None:
    """The winner decides precision, kernels and compilation. Liger's fused loss stays, since it saves memory."""
    setup = winner.setup
    for name, value in setup.precision.training_arguments.items():
        setattr(args, name, value)
    args.mixed_precision = "bf16" if args.bf16 else "fp16" if args.fp16 else "no"
    args.torch_compile, args.torch_compile_backend, args.torch_compile_mode = False, None, None
    fused_loss = {"fused_linear_cross_entropy": True} | (args.liger_kernel_config or {})
    if args.use_cpu or hasattr(args, "loss_type") or not fused_loss["fused_linear_cross_entropy"]:
        args.use_liger_kernel = False  # TRL's trainers have losses of their own that keep no logits
    args.liger_kernel_config = Kernels().liger_switches | {"fused_linear_cross_entropy": args.use_liger_kernel}
    if setup.fusion.optimizer and args.optim == OptimizerNames.ADAMW_TORCH:
        args.optim = OptimizerNames.ADAMW_TORCH_FUSED
    args.logging_nan_inf_filter = False  # it reads each loss, so the GPU would idle through the rest of Trainer's step

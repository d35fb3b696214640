"""One `train()` of a trainer under a winner. The setup acts inside `training_step`, and nowhere else."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from accelerate.utils import send_to_device
from transformers.training_args import OptimizerNames

from sweeper.cell.timing import clock
from sweeper.errors import Unsupported, is_out_of_memory
from sweeper.loops.loaders import Loaders
from sweeper.loops.running import Running
from sweeper.loops.trainer import overheads, rollouts
from sweeper.loops.trainer.optimizers import optimizer_of
from sweeper.loops.trainer.refusals import refuse_layout
from sweeper.loops.trainer.steps import Steps, autocast_of, cores_of, models_of, shards
from sweeper.loops.trainer.wrapping import require, wrapped
from sweeper.options.offload.optimizer import OffloadedOptimizer, offloaded
from sweeper.options.precision import Dtype
from sweeper.options.setup import Setup
from sweeper.records import Winner
from sweeper.records.trainings import Training
from sweeper.shadow import install
from sweeper.shadow.patching import apply_patch, patch_on
from sweeper.shadow.room import held_bytes, usable_bytes
from sweeper.shadow.shadow import Terms
from sweeper.shadow.sharding import NEEDS_WHOLE_WEIGHTS

# What the step reads of Trainer, besides the methods that are wrapped.
PRIVATE_NAMES = ("_get_num_items_in_batch",)


class Run(Running):
    def __init__(
        self,
        trainer: Any,
        winner: Winner,
        strict: bool = False,
        cell_facts: dict[str, Any] | None = None,
        note: Callable[[Training], None] = lambda _: None,
    ) -> None:
        """`cell_facts` are fields of `Target`. In a cell a failure is a result, and so nothing is run again."""
        super().__init__(type(trainer).__name__, winner, trainer.args.device, strict, note)
        self.trainer = trainer
        self.steps: Steps | None = None  # made at the first step, when the model is where it will train
        self._cell_facts = cell_facts
        self._refused: dict[str, str] = {}  # the groups that failed before the first step, and why
        self._offloaded: OffloadedOptimizer | None = None
        self._fetched: list[Any] = []
        self._rollouts: list[Any] = []  # of the present step, that have yet to be trained on
        self._halves = rollouts.Halves()
        self._training_began = 0.0

    @contextmanager
    def attached(self) -> Iterator[None]:
        """The block of `train()`."""
        trainer = self.trainer
        refuse_layout(trainer)
        require(trainer, *PRIVATE_NAMES)
        trainer.applied = self.applied
        self._patch(models_of(trainer))
        wrappers = {
            "call_model_init": self._call_model_init,
            "create_optimizer": self._create_optimizer,
            "get_batch_samples": self._get_batch_samples,
            "training_step": self._training_step,
            "evaluation_loop": self._evaluation_loop,
            "prediction_step": self._prediction_step,
            "log": self._log,
        }
        with ExitStack() as stack:
            stack.callback(self._finish)
            for name, wrapper in wrappers.items():
                stack.enter_context(wrapped(trainer, name, wrapper))
            if rollouts.generates(trainer) and not rollouts.obstacle(trainer) and self._cell_facts is None:
                stack.enter_context(wrapped(trainer, "training_step", self._step_on_rollouts))
                stack.enter_context(wrapped(trainer, "_prepare_inputs", rollouts.prepare_inputs))
            stack.enter_context(overheads.quick_loop(trainer))
            stack.enter_context(overheads.quick_8_bit_steps(trainer))
            stack.enter_context(overheads.losses_filtered_on_device(trainer))
            stack.enter_context(self._scaling_losses())
            if self._cell_facts is None:
                stack.enter_context(self._helping_loaders())
            yield

    def start(self) -> Steps:
        """The steps of the model as the trainer has prepared it."""
        trainer = self.trainer
        if self.steps and self.steps.models == models_of(trainer):
            return self.steps
        self._finish_steps()
        terms = Terms(
            self._first_setup() if self._cell_facts is None else self.winner.setup,
            self.applied.say,
            self.winner.check,
            self.winner.asks_for_precision,
            autocast_of(trainer),
            self._cell_facts or {},
        )
        self.steps = Steps(trainer, self.winner, terms, self._refused, recovers=self._cell_facts is None)
        return self.steps

    def _first_setup(self) -> Setup:
        return self._setup_for(cores_of(self.trainer)[0], autocast_of(self.trainer), self.trainer.args)

    def _training_step(self, own: Callable[..., Any], model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        steps = self.start()
        fetched = self._fetched
        self._fetched = []
        if fetched:
            self.training.steps += 1
            steps.plan(own, fetched, num_items_in_batch, self._fitting)
        loss = steps.take(own, model, inputs, num_items_in_batch)
        self.report(steps)
        if self._offloaded and "offload" in self.applied.left_out:
            self._offloaded.wanted = False
        return loss

    def _step_on_rollouts(
        self, own: Callable[..., Any], model: Any, inputs: Any, num_items_in_batch: Any = None
    ) -> Any:
        halves = self._halves
        device = self.trainer.args.device
        if self._fetched:
            began = clock(device)
            with self._rolling_out():
                self._fetched = rollouts.roll_out(self.trainer, self._fetched)
            self._rollouts = list(self._fetched)
            self._training_began = clock(device)
            halves.rollouts_s.append(self._training_began - began)
        if not self._rollouts:  # the script takes a step of its own
            return own(model, inputs, num_items_in_batch)
        loss = own(model, self._rollouts.pop(0), num_items_in_batch)
        if not self._rollouts:  # only then, since reading the clock waits for the GPU
            halves.training_s.append(clock(device) - self._training_began)
        return loss

    def _rolling_out(self) -> AbstractContextManager[None]:
        return self.start().rolling_out()

    def _get_batch_samples(self, own: Callable[..., Any], batches: Iterator[Any], count: int, device: Any) -> Any:
        steps = self.steps
        with ExitStack() as stack:
            if steps and steps.rebatches:
                stack.enter_context(overheads.batches_on_host(self.trainer))
                if self.trainer.accelerator.num_processes == 1:
                    device = "cpu"  # for the count of labels, which the step reads too
            elif steps and steps.dispatchers[0].trusts_loss:
                batches = stack.enter_context(overheads.batches_known_on_host(self.trainer, batches))
            self._fetched, labels = own(batches, count, device)
        return self._fetched, labels

    def _create_optimizer(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer = self.trainer
        setup = self.winner.setup
        fuses = setup.fusion.optimizer and trainer.args.optim == OptimizerNames.ADAMW_TORCH
        with patch.object(trainer.args, "optim", OptimizerNames.ADAMW_TORCH_FUSED) if fuses else nullcontext():
            optimizer = own(*args, **kwargs)
        if setup.offload.of_optimizer and not shards(trainer):
            try:  # now, before it loads a checkpoint's state
                install.require_support(trainer.model, setup, ["offload"], is_twin=False)
                self._offloaded = offloaded(optimizer_of(trainer))
            except Unsupported as error:
                self._refused["offload"] = str(error)
        return optimizer

    def _call_model_init(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        model = own(*args, **kwargs)
        self._patch([model])
        return model

    def _evaluation_loop(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Evaluation gets the setup's memory back if that would more than double its room."""
        device = self.trainer.args.device
        if self.steps and self.steps.extra_bytes > usable_bytes(device, share=1) - held_bytes(device):
            self.steps.release()
        return own(*args, **kwargs)

    def _prediction_step(self, own: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """It gets that memory too if it runs out without it."""
        if self.steps and self.steps.extra_bytes and self.trainer.accelerator.num_processes == 1:
            try:
                return own(model, send_to_device(inputs, self.trainer.args.device), *args, **kwargs)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            self.steps.release()
        return own(model, inputs, *args, **kwargs)

    def _log(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        if self.steps and self.steps.metrics and self.trainer.model.training:
            self.steps.metrics.flush()
        own(*args, **kwargs)

    def _patch(self, models: list[Any]) -> None:
        setup = self.winner.setup
        if setup.kernels.patch:
            for model in models:
                try:
                    if shards(self.trainer) and not patch_on(model).name:
                        raise Unsupported(NEEDS_WHOLE_WEIGHTS)
                    apply_patch(model, setup, self.winner.check)
                except Unsupported as error:
                    self._refused["kernels"] = str(error)

    @contextmanager
    def _scaling_losses(self) -> Iterator[None]:
        """A winner in fp16 needs a loss scale, which the accelerator has only if the script asks for fp16 itself."""
        accelerator = self.trainer.accelerator
        in_fp16 = self.winner.asks_for_precision and self.winner.setup.precision.dtype is Dtype.fp16
        if accelerator.scaler or not in_fp16:
            yield
            return
        scaler = torch.amp.GradScaler(self.trainer.args.device.type)

        def unscale_gradients(_: Callable[..., None], optimizer: Any = None) -> None:
            scaler.unscale_(self.trainer.optimizer.optimizer)

        with patch.object(accelerator, "scaler", scaler), wrapped(accelerator, "unscale_gradients", unscale_gradients):
            yield
        if getattr(self.trainer.optimizer, "scaler", None) is scaler:
            self.trainer.optimizer = self.trainer.optimizer.optimizer  # the next `train()` prepares it again

    @contextmanager
    def _helping_loaders(self) -> Iterator[None]:
        with closing(Loaders(helps=True)) as loaders:
            yield
        self.training.notes += loaders.notes()

    def _finish_steps(self) -> None:
        if self.steps:
            self.steps.release()
        self.steps = None

    def _finish(self) -> None:
        self.training.notes += self._halves.notes()
        if self.steps:
            self.conclude(self.steps)
        else:
            self.note(self.training)
        self._finish_steps()
        if self._offloaded:
            self._offloaded.wanted = False

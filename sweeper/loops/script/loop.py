"""A user's trainer as a cell's `Loop`, so that the same code checks, times and re-times it."""

import math
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from copy import deepcopy
from functools import cached_property, partial
from typing import Any, NoReturn, TypeVar
from unittest.mock import patch

import safetensors.numpy
import torch
from accelerate.utils import send_to_device
from torch import Tensor
from transformers import GenerationMixin

from sweeper.batching.examples import collated_like
from sweeper.batching.inputs import collate
from sweeper.batching.layout import NotUnderstood
from sweeper.batching.unpadding import Packing, Unpadding
from sweeper.cell.loop import Arrangement, DummyBatch, Loop, MicroBatch, StepMetrics, Variant, terms_of, trainable
from sweeper.cell.origins import Origins
from sweeper.config import Optimizer
from sweeper.errors import Unsupported, is_out_of_memory
from sweeper.kernels import noise
from sweeper.kernels.shards import local
from sweeper.loops.commands import require_own_options
from sweeper.loops.script import recorded
from sweeper.loops.script.batches import Batch
from sweeper.loops.script.epochs import Epoch
from sweeper.loops.script.generation import CellGeneration
from sweeper.loops.script.longest import longest_batches
from sweeper.loops.script.replay import LogProbs
from sweeper.loops.script.setups import Placement
from sweeper.loops.sizes import token_rows
from sweeper.loops.trainer import balancing, rebatched, rollouts, stock
from sweeper.loops.trainer.steps import Steps as TrainerSteps
from sweeper.loops.trainer.steps import models_of, shards
from sweeper.loops.trainer.wrapping import unwrapped_method, wrapped
from sweeper.models.structure import backbone
from sweeper.options.checkpointing import CheckpointMode
from sweeper.options.offload.optimizer import steps_weights_apart
from sweeper.records import CellFolder, Example, Job, Sketches, Speed, Steps, files
from sweeper.runtime import ranks
from sweeper.shadow import install
from sweeper.shadow.check import attempt
from sweeper.shadow.sharding import gathered_on_use
from sweeper.workloads.applied import AppliedSetup, backward_on_this_thread
from sweeper.workloads.task import Loss

T = TypeVar("T")

GENERATES = (
    "its trainer generates text during its step, and is not TRL's GRPOTrainer or RLOOTrainer. What is sampled changes "
    "with the setup, so no two steps could be compared. Try `sweeper run`"
)
WHOLE_MATRICES = ("Muon", "Adafactor")  # optimizers whose update of a shard needs the other ranks' rows


class ScriptLoop(Loop):
    """A user's trainer as a `Loop`, whose examples are the trainer's batches.

    A step of them is never split here, since the trainer does that.
    """

    def __init__(self, job: Job, trainer: Any, epoch: Epoch, placement: Placement, log_probs: LogProbs) -> None:
        self.job = job
        self.trainer = trainer
        self.epoch = epoch
        self.log_probs = log_probs
        self.model = trainer.model
        self.weights = trainable(trainer.model)
        self.origins = placement.inventory.trace() if placement.inventory else Origins.unchanged(self.weights)
        self.optimizers = [trainer.optimizer.optimizer]
        self.settings = Optimizer(lr=trainer.args.learning_rate or 1, clip=trainer.args.max_grad_norm or math.inf)
        self.has_users_optimizer = not steps_weights_apart(self.optimizers[0])
        self.scaler = trainer.accelerator.scaler or torch.amp.GradScaler(trainer.args.device.type, enabled=False)
        self.is_main_rank = not ranks.own()
        self.keeps_state = any(stock.users_code(trainer))
        self.ready_s = 0.0  # from the command's start to the end of its first, small step
        self.unseen: Callable[[int, int], list[list[Batch]]] = lambda *_: []
        self._run = placement.run
        self._plain = placement.everyone[0]
        self._first_check_s = 0.0
        self._around_backward: Callable[[], AbstractContextManager[Any]] = nullcontext
        self._edited = False  # whether the cell has edited the model since the shadow last accepted its edits
        self._always = ExitStack()
        if self.steps:  # a cell is one long training step
            self._always.enter_context(self.steps.shadow.active())
        for group in self.optimizers[0].param_groups:  # in a warm-up the first rate is zero, and would check nothing
            group["lr"] = group.get("initial_lr", group["lr"])
        self._generation: CellGeneration | None = None
        if isinstance(epoch.loader, recorded.Recorded):
            self._always.enter_context(wrapped(trainer, "_prepare_inputs", partial(recorded.rescored, trainer)))
            if rollouts.calls_generate(trainer):
                self._generation = CellGeneration(trainer, epoch.loader, self.steps)
        else:
            for name in ("generate", "generate_batch"):
                setattr(GenerationMixin, name, _refuse_generation)

    @property
    def steps(self) -> TrainerSteps | None:
        """What takes the steps under the cell's setup. None for the script as written, and for its plain forms."""
        return self._run.start() if self._run else None

    @property
    def applied(self) -> AppliedSetup:
        live = self.steps and self.steps.shadow.live
        return live.applied if live else self._plain

    @property
    def rebatches(self) -> bool:
        return bool(self.steps and self.steps.rebatches)

    def warm_up(self, batches: list[Batch]) -> None:
        """Run one small batch, with padding if there is any: the start-up check runs, and sees the loss's gradient.

        Every cell does so, since the script's step or its model may keep state.
        """
        try:
            self.backward([[min(batches, key=lambda batch: (not batch.has_padding, batch.size))]])
        except Exception as error:
            if self.job.cell.timing or ranks.count() > 1 or not is_out_of_memory(error):
                raise  # an untimed cell has its fallbacks yet to take
        self.discard()
        self.left_out()
        self.applied.take_optimizer(self.optimizers[0])

    def step(self, examples: list[Batch]) -> StepMetrics:
        """One optimizer step, through the trainer's own loop."""
        trainer = self.trainer
        if self._edited:
            self._accept_edits()
            self._edited = False
        if trainer.state.global_step + 1 >= trainer.state.max_steps:  # some schedules refuse to go past their end
            trainer.lr_scheduler.step = lambda *_: None
        loss, norm = self.epoch.step(self._inputs(examples), len(examples))
        return StepMetrics(trainer.accelerator.reduce(loss, "mean"), torch.as_tensor(0.0 if norm is None else norm))

    def split(self, examples: list[Batch]) -> list[MicroBatch]:
        """Each rank has its own inputs in these batches, whose terms must be counted only once."""
        return [examples if self.is_main_rank else DummyBatch(examples)]

    def each_backward(
        self, batches: list[MicroBatch], terms: int, detailed: bool = False
    ) -> Iterator[tuple[MicroBatch, Loss]]:
        """The trainer's forward and backward passes over one step, as the first of its run, and with no update."""
        trainer = self.trainer
        device = self.trainer.args.device
        (whole,) = batches
        self._accept_edits()
        parts = [part for batch in whole for part in self._fitting(batch)]
        samples, labels = trainer.get_batch_samples(self._inputs(parts), len(parts), device)
        trainer.current_gradient_accumulation_steps = len(samples)
        trainer.state.global_step = 0
        loss = torch.zeros((), device=device)
        # accelerate divides each loss by this, and Trainer keeps it at one.
        divided = patch.dict(trainer.accelerator.gradient_state.plugin_kwargs, num_steps=terms // terms_of(whole))
        with divided, self._around_backward():
            for index, sample in enumerate(samples):
                trainer.accelerator.gradient_state._set_sync_gradients(index == len(samples) - 1)
                with nullcontext() if self._run else self.applied.batch_of(1):
                    loss += trainer.training_step(self.epoch.model, sample, labels)
        yield whole, Loss(loss.cpu() / ranks.count(), None)
        self._unscale()

    def clip(self) -> Tensor:
        if self.trainer.args.max_grad_norm:
            norm = super().clip()
        else:
            norm = torch.nn.utils.get_total_norm(self.present_gradients().values())
        return norm.full_tensor() if hasattr(norm, "full_tensor") else norm

    def reset_optimizers(self) -> None:
        if not self.has_users_optimizer:
            self.optimizers[0].state.clear()

    def plain_optimizers(self, weights: dict[str, Tensor]) -> list[torch.optim.Optimizer] | None:
        """The trainer's own optimizer, unfused and with its state on the device. No option touches any other kind."""
        own = self.optimizers[0]
        needs_whole = shards(self.trainer) and type(own).__name__ in WHOLE_MATRICES
        if self.has_users_optimizer or needs_whole or getattr(own, "is_paged", False):
            return None
        groups = []
        for name, copy in weights.items():
            weight = self._present(name)
            for group in own.param_groups:
                if any(weight is each for each in group["params"]):
                    groups.append(group | {"params": [copy], "fused": None})
        plain = object.__new__(type(own))
        vars(plain).update({name: value for name, value in vars(own).items() if name not in ("step", "offloaded")})
        plain.param_groups = groups
        plain.state = defaultdict(dict)
        plain._optimizer_step_pre_hooks = OrderedDict()
        plain._optimizer_step_post_hooks = OrderedDict()
        return [plain]

    def plain_dtype(self, name: str) -> torch.dtype:
        """The script's own: if that rounds updates away, the survey has warned of it, and every setup does too."""
        return self._present(name).dtype

    def gather(self, value: T) -> list[T]:
        return ranks.gather(value)

    @contextmanager
    def checking(self) -> Iterator[None]:
        self._edited = True
        with _without_neftune(self.model), super().checking():
            yield

    def checked(self, name: str, compute: Callable[[], Sketches]) -> Sketches:
        began = time.monotonic()
        with ExitStack() as stack:
            if self.job.prepared.script and self.job.prepared.script.replays:
                stack.enter_context(patch.object(self, "_around_backward", partial(self.log_probs.of_step, name)))
            if self.applied.on_layout and self.applied is self._plain:  # the routing must learn each batch's layout
                unpadding = Unpadding()
                self.applied.apply("unpadding", unpadding)
                stack.callback(self.applied.apply, "unpadding", None)
                stack.enter_context(unpadding.handling(Packing.none))
            sketches = compute()
        self._first_check_s = self._first_check_s or time.monotonic() - began
        sketches.token_losses = self.log_probs.flat(name)
        if self._generation:
            sketches.generated = self._generation.observed()
        return sketches

    def save_recordings(self, place: CellFolder) -> None:
        log_probs = self.log_probs.recorded()
        if log_probs and self.is_main_rank:
            files.write_bytes(place.log_probs, safetensors.numpy.save(log_probs))

    def fingerprint(self, steps: Steps) -> str:
        return self.job.prepared.examples  # the batches were compared with the survey's as they were fetched

    def later_arrangement(self, steps: Steps) -> Arrangement:
        return self.split

    def variants(self, steps: Steps) -> dict[str, Variant]:
        """A step that keeps state has none. Only a rebatched step can take copies of its batches unchanged."""
        if self.keeps_state:
            return {}
        found = {"after another of the same shape": Variant(1, self.split)}
        if self.rebatches and not balancing.is_on(self.trainer):
            to_fill = min(self.applied.budget, self.job.prepared.workload.step_tokens or 1) / sum(map(len, steps.later))
            found["in a full micro-batch"] = Variant(1, partial(self._repeated, math.ceil(to_fill)))
            found["in several micro-batches"] = Variant(2, partial(self._repeated, math.ceil(3 * to_fill)))
        return found

    def model_examples(self, step: list[Batch]) -> list[Example]:
        """The step's rows of token ids, from rank 0.

        Under FSDP only a setup's own shadow can run the backbone by itself.
        """
        if not self._can_run_backbone:
            return []
        return ranks.gather([Example.all_labelled(ids) for batch in step for ids in token_rows(batch.inputs)])[0]

    def model_loss(self, examples: list[Example]) -> Loss:
        """A fixed projection of the last hidden states, since the script's own loss needs the script's own batches."""
        applied = self.applied
        self._accept_edits()
        with self._running_backbone(), applied.batch_of(applied.tokens(examples)):
            batch = collate(examples, applied)
            hidden = backbone(applied.model)(**batch.inputs, use_cache=False)[0].flatten(0, 1)[batch.positions]
        terms = (hidden.float() * noise.normal("model loss", hidden.shape[1:], 1.0, hidden.device)).sum(1)
        share = terms.mean()
        return Loss(share.detach() if shards(self.trainer) else share, terms.detach())

    def run_worst_batches(self, steps: Steps) -> None:
        """Run a batch of the data's longest examples, and if steps are rebatched, the fullest that they can make."""
        script = self.job.prepared.script
        applied = self.applied
        assert script
        seen = [batch for group in (steps.check, steps.later, *steps.timed) for batch in group]
        rows = [item.index for item in steps.lengths]
        worst, *padded = longest_batches(self.epoch.loader, rows) if rows else [max(seen, key=lambda each: each.size)]
        if isinstance(self.epoch.loader, recorded.Recorded):
            worst = Batch.of(recorded.at_full_length(worst.inputs, self.trainer.args.max_completion_length))
        if self._generation:
            self._generation.fill_cache()
        is_above = applied.setup.checkpointing.mode is CheckpointMode.above
        if is_above and worst.padded > applied.setup.threshold_tokens and not self.rebatches:
            raise Unsupported("checkpointing=above needs sweeper to form the batches; try checkpointing=partial")
        # A small batch goes first, so that the others meet gradients that are already there.
        self.backward([[steps.later[0], worst, *padded]])
        if self.steps and self.steps.dispatched.merges:
            self.backward([_fullest_step([*seen, worst], script.accumulation, applied.budget)])
        examples = sorted(self.examples_in([*seen, worst]), key=len) if self.rebatches else []
        fullest = applied.worst_batches(examples, script.accumulation * worst.padded) if examples else []
        if self.steps and self.rebatches and self.steps.shadow.in_place:
            self.steps.run_under_fsdp(unwrapped_method(self.trainer.training_step), fullest, torch.tensor(len(worst)))
        else:
            for batch in fullest:
                with backward_on_this_thread():
                    applied.loss(batch, terms_of(batch)).share.backward()
        self.discard()

    def longest_example(self, steps: Steps) -> Example | None:
        if not self.rebatches or shards(self.trainer):
            return None
        return max(self.examples_in(steps.check), key=len, default=None)

    def computed_tokens(self, examples: list[Batch]) -> int:
        applied = self.applied
        found = self.examples_in(examples) if self.rebatches else []
        if found:
            return sum(map(applied.tokens, applied.split(found)))
        packed = applied.setup.packed and self.steps and "batching" not in self.steps.left_out
        return sum(len(batch) if packed else batch.padded for batch in examples) // ranks.count()

    def fresh_steps(self, count: int) -> tuple[list[list[Batch]], float]:
        """Where the trainer's batches stay as they are, one of them stands for a step."""
        script = self.job.prepared.script
        assert script
        size = script.accumulation if self.rebatches or (self.steps and self.steps.dispatched.merges) else 1
        return self.unseen(count, size), script.new_shapes * script.accumulation / size

    def generation_s_per_token(self) -> float:
        return self._generation.seconds_per_trained_token() if self._generation else 0

    def all_weights(self) -> list[Tensor]:
        lives = [shadow.live for shadow in self.steps.shadows if shadow.live] if self.steps else []
        own = [local(weight) for model in models_of(self.trainer) for weight in model.parameters()]
        return own + [copy for live in lives for copy in live.copies.values()]

    def startup_s(self, steps: Steps, speed: Speed | None) -> float:
        """The time to the first step, with the first checked step's one-off costs, such as compilation."""
        computing_s = sum(map(len, steps.check)) / speed.tokens_per_s if speed else 0
        return self.ready_s + max(0, self._first_check_s - computing_s)

    def left_out(self) -> dict[str, str]:
        if not self.steps:
            return {}
        require_own_options(self.job, self.steps.failed)
        setup = self.job.cell.choice.setup
        if setup.precision.pure and not self.applied.setup.precision.pure:
            raise Unsupported("the script trains weights in fp32, and they keep their dtype")
        return self.steps.left_out

    def examples_in(self, batches: list[Batch]) -> list[Example]:
        """The examples of batches of token ids and next-token labels. Empty for any other batches."""
        with suppress(NotUnderstood):
            return rebatched.labelled(rebatched.read([batch.inputs for batch in batches], self.model))
        return []

    @cached_property
    def _can_run_backbone(self) -> bool:
        has_shadow = self.applied is not self._plain
        if not install.reads_tokens(self.applied.model) or (shards(self.trainer) and not has_shadow):
            return False

        def probe() -> None:
            with torch.no_grad(), torch.compiler.set_stance("force_eager"), self._running_backbone():
                self.applied.task.probe(self.applied)

        return not ranks.agreed(attempt(probe))

    @contextmanager
    def _running_backbone(self) -> Iterator[None]:
        """Leaves the buffers as they were, since cells differ in how often they come here."""
        live = self.steps and self.steps.shadow.live
        buffers = {buffer: buffer.clone() for buffer in self.model.buffers()}
        with gathered_on_use(self.model) if live and live.in_place else nullcontext(), self.applied.autocast():
            yield
        for buffer, values in buffers.items():
            buffer.data.copy_(values)

    def _accept_edits(self) -> None:
        if self.steps:
            for shadow in self.steps.shadows:
                if shadow.live and shadow.live.is_on:
                    shadow.live.mirror.accept()

    def _present(self, name: str) -> Tensor:
        """The present weight that holds the one of this original name, or its first rows."""
        place = self.origins.tensors[name]
        return self.weights[place if isinstance(place, str) else place.parts[0][0].name]

    def _repeated(self, copies: int, examples: list[Batch]) -> list[MicroBatch]:
        return self.split(examples * copies)

    def _inputs(self, batches: list[Batch]) -> Iterator[Any]:
        """Copies, since a step may change its inputs, and on the device to which the loader would have sent them."""
        device = None if self.rebatches else getattr(self.epoch.loader, "device", None)
        for batch in batches:
            yield send_to_device(deepcopy(batch.inputs), device) if device else deepcopy(batch.inputs)

    def _fitting(self, batch: Batch) -> list[Batch]:
        """For lack of memory, the reference and the yardstick may take a batch one example at a time."""
        cell = self.job.cell
        script = self.job.prepared.script
        may_split = script and not (self._run or cell.timing or script.own_step or cell.ranks > 1)
        examples = self.examples_in([batch]) if may_split and batch.padded > self.applied.budget else []
        return [Batch.of(collated_like(batch.inputs, [example])) for example in examples] or [batch]


def _fullest_step(batches: list[Batch], accumulation: int, budget: int) -> list[Batch]:
    """Copies of the batch of which the most tokens can be merged."""
    steps = ([batch] * max(1, min(accumulation, budget // len(batch))) for batch in batches)
    return max(steps, key=lambda step: sum(map(len, step)) * (len(step) > 1))


@contextmanager
def _without_neftune(model: Any) -> Iterator[None]:
    """Switch NEFTune's noise off, as checked steps do dropout: its values depend on the dtype."""
    with ExitStack() as stack:
        for module in model.modules():
            if "neftune_noise_alpha" in vars(module):
                stack.enter_context(patch.object(module, "neftune_noise_alpha", 0))
        yield


def _refuse_generation(*_: Any, **__: Any) -> NoReturn:
    raise Unsupported(GENERATES)

"""Choosing and taking each optimizer step of a trainer: rebatched by us, or the trainer's own on the shadows."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from sweeper.batching.layout import NotUnderstood
from sweeper.loops.fitting import Fitting
from sweeper.loops.sizes import Sizes
from sweeper.loops.trainer import balancing, rebatched, rollouts, stock
from sweeper.loops.trainer.dispatched import DispatchedSteps, TrainerStep
from sweeper.loops.trainer.metrics import REBATCHED_METRICS, TokenMetrics
from sweeper.loops.trainer.optimizers import NOT_FUSED, is_fused, optimizer_of, put_optimizer_in_train_mode
from sweeper.models.structure import checkpoints_itself
from sweeper.models.traversal import modules_of, optimized_weights
from sweeper.options.base import Depth
from sweeper.options.fusion import Fusion
from sweeper.options.generation import NOTHING_GENERATES
from sweeper.options.parallel import Strategy
from sweeper.options.precision import Dtype
from sweeper.options.setup import Setup
from sweeper.records import Winner
from sweeper.runtime import ranks
from sweeper.shadow.generating import Generating
from sweeper.shadow.install import core_of, unwrapped
from sweeper.shadow.recovery import Backup, recovering
from sweeper.shadow.room import Room, limited
from sweeper.shadow.shadow import Shadow, Terms
from sweeper.shadow.sharding import is_sharded

REBATCHED = "a rebatched step"  # the kind of work that the shadow is checked on
NO_LABELS = "a step has no labelled token"
HEAD_IS_SHARDED = "FSDP gathers the head only inside the model's forward pass"
LOSS_PARTS = {"fusion": "the fused loss", "kernels": "Liger's cross entropy"}  # of groups whose other parts still run


def models_of(trainer: Any) -> list[Any]:
    """The model that is trained, and the frozen one that a preference trainer compares it with."""
    reference = getattr(trainer, "ref_model", None)
    return [trainer.model] if reference is None else [trainer.model, reference]


def cores_of(trainer: Any) -> list[Any]:
    """The models that get shadows. FSDP ties its hooks to the whole tree."""
    return models_of(trainer) if shards(trainer) else list(map(core_of, models_of(trainer)))


def autocast_of(trainer: Any) -> Dtype | None:
    """The dtype of the autocast that the trainer runs its model under, if any."""
    mixed = trainer.accelerator.mixed_precision
    return Dtype(mixed) if trainer.accelerator.native_amp and mixed in (Dtype.bf16, Dtype.fp16) else None


def shards(trainer: Any) -> bool:
    """Whether its model is sharded, or will be as it starts to train."""
    return bool(trainer.is_fsdp_enabled) or is_sharded(trainer.model)


class Steps:
    def __init__(self, trainer: Any, winner: Winner, terms: Terms, refused: dict[str, str], recovers: bool) -> None:
        """`refused` are the groups that cannot run in this trainer. With `recovers`, a failed pass is run again."""
        self.trainer = trainer
        self.winner = winner
        self.models = models_of(trainer)
        self.shadows = [Shadow(model, terms) for model in cores_of(trainer)]
        self.shadow = self.shadows[0]
        self.recovers = recovers and not self.shadow.in_place  # ranks would no longer gather the same weights
        self.dispatched = DispatchedSteps(trainer, self.shadows, self.recovers)
        self.dispatchers = self.dispatched.dispatchers
        self.generating = Generating(self.dispatchers[0], winner.memory_limit_gb)
        self.metrics: TokenMetrics | None = None
        self.rebatches = False  # whether steps are rebatched, but for an odd one
        self.cause: str | None = None  # why they are not
        self.refused = refused
        self._say = terms.say
        self._batches: list[Any] = []  # of the present optimizer step, if it is rebatched
        self._examples: rebatched.Step = []
        self._weights: list[Tensor] = []  # that may get a gradient
        self._metric_names: set[str] = set()
        self._loss_settings: list[object] = []  # as they were when the rebatched step was checked
        self._refusal: tuple[int, str] | None = None  # the shadow's generation in which that check failed, and why
        self._modules = modules_of(trainer.model)
        self._train_flags: list[bool] = []  # as `model.train()` last left them
        for shadow in self.shadows:
            shadow.stopped = rollouts.obstacle(trainer)
        self._exclude({})

    @property
    def left_out(self) -> dict[str, str]:
        found = self._idle_fusion() | self._lost_without_our_loss() | self.failed
        for shadow in self.shadows[:0:-1]:
            found |= {group: why for group, why in shadow.left_out.items() if group != "generation"}
        found |= self.shadow.left_out
        return found | self._other_layout()

    @property
    def failed(self) -> dict[str, str]:
        """The groups that are left out because they could not run under either kind of step."""
        found = self.refused | self.generating.left_out | self._idle_generation(self.shadow)
        for dispatcher in reversed(self.dispatchers):
            found |= dispatcher.shadow.failed | dispatcher.left_out
        found.pop("budget", None)  # if batches cannot be merged, a rebatched step still has it
        return found

    @property
    def has_used_shadow(self) -> bool:
        """Whether the latest steps have run under the setup, and not as the script wrote them."""
        return bool(self.shadow.live) and (self.rebatches or self.dispatchers[0].has_run)

    @property
    def awaits_check(self) -> bool:
        """Whether no step has yet had anything to check the setup on, such as a label."""
        return not (self.cause or self.rebatches or self.dispatchers[0].left_out or self.shadow.stopped)

    @property
    def extra_bytes(self) -> int:
        return sum(shadow.live.extra_bytes for shadow in self.shadows if shadow.live)

    def release(self) -> None:
        for shadow in self.shadows:
            shadow.release()

    def switch(self, setup: Setup, on_trial: bool = False) -> None:
        """Take another setup from the next step on. One that is `on_trial` gives way to the last, if it fails."""
        for shadow in self.shadows:
            shadow.switch(setup, on_trial)

    def pause(self) -> None:
        """Before steps that the script takes as it is written, give it the memory that it would have alone."""
        if self.metrics:
            self.metrics.flush()
        self._batches = []
        self.dispatched.begin_step(self._weights)
        if any(ranks.gather(self.extra_bytes)):
            self.release()

    @contextmanager
    def rolling_out(self) -> Iterator[None]:
        """The block in which the trainer generates its batches, and takes its passes without gradients over them."""
        if self.shadow.in_place:  # its options are edits to the model, and have not been checked with a cache
            yield
            return
        cause = stock.why_trainer_step(self.trainer, self.shadow.setup, [], sharded=False)
        self._exclude(self._needing_our_batches(str(cause)))
        with self.dispatched.dispatching(), self.generating.dispatching():
            yield

    def plan(self, own: TrainerStep, batches: list[Any], divisor: Any, fitting: Fitting | None) -> None:
        """Decide who takes the optimizer step over these batches. All ranks decide alike."""
        trainer = self.trainer
        self._weights = optimized_weights(trainer.optimizer)
        self._batches = []
        lasting = stock.why_trainer_step(trainer, self.shadow.setup, self._weights, self.shadow.in_place)
        if not lasting and divisor is None:
            lasting = "the trainer's loss is no mean over a whole step's tokens"
        odd = None if lasting else self._read(batches)
        lasting, odd = (next(filter(None, each), None) for each in zip(*ranks.gather((lasting, odd)), strict=True))
        if not (lasting or odd):
            if not (self._refusal and self._refusal[0] == self.shadow.generation):
                self._fit(fitting, batches, rebatches=True)
            lasting, odd = self._admit(own, batches)
        if lasting or odd:
            self._fit(fitting, batches, rebatches=False)

        if not (lasting or odd):
            self._batches = batches
            self.rebatches = True
            self.cause = None
        elif lasting or not (self.rebatches or odd == NO_LABELS):
            self.rebatches = False
            self.cause = lasting or odd
            self._exclude(self._needing_our_batches(str(self.cause)))
        elif odd != NO_LABELS:
            self._say(f"The trainer takes a step itself, without the setup's token budget and fused loss: {odd}.")
        self.dispatched.begin_step(self._weights)
        if not self._batches or self.shadow.in_place:
            self.dispatched.prepare(len(batches), may_merge=not self.rebatches)
        if self.dispatchers[0].merges and not self._batches:
            self.dispatched.merge(batches, partial(self._room, rebatches=False))

    def take(self, own: TrainerStep, model: Any, inputs: Any, divisor: Any) -> Tensor:
        """What the trainer's `training_step` would do for one batch, and return."""
        if not self._batches:
            return self.dispatched.take(own, model, inputs, divisor)
        if not self.trainer.accelerator.sync_gradients:  # one rebatched step stands for all batches, at the last
            return torch.zeros((), device=self.trainer.args.device)
        batches = self._batches
        self._batches = []
        if self.shadow.in_place:
            live = self.shadow.live
            assert live
            split = live.applied.split(rebatched.labelled(self._examples))
            return self.run_under_fsdp(own, split, divisor)
        work = partial(self._rebatched_step, own, model, batches, divisor)
        if not self.recovers:
            return work()
        backup = Backup(self._weights, self.trainer.args.device)
        return recovering([self.shadow], work, backup.restore, "A step", lambda: backup.is_complete)

    def run_under_fsdp(self, own: TrainerStep, batches: list[Any], divisor: Any) -> Tensor:
        """Run these micro-batches of examples, each through the trainer's own step."""
        packed = self.shadow.setup.packed and "batching" in self.shadow.groups
        total = torch.zeros((), device=self.trainer.args.device)
        for batch in rebatched.as_trainers_batches(batches, packed):
            total += self.dispatched.take(own, self.trainer.model_wrapped, batch, divisor)
        return total

    def _fit(self, fitting: Fitting | None, batches: list[Any], rebatches: bool) -> None:
        shadow = self.shadow
        if not (fitting and self._weights) or shadow.stopped or (not rebatches and self._needing_a_budget(always=True)):
            return

        self.switch(fitting.setup_for(Sizes.of(batches), shadow.setup, rebatches, partial(self._room, rebatches)))

    def _read(self, batches: list[Any]) -> str | None:
        """Returns why this step's batches cannot be rebatched, if so."""
        try:
            self._examples = rebatched.read(batches, self.trainer.model)
        except NotUnderstood as why:
            return str(why)
        return None if rebatched.labelled(self._examples) else NO_LABELS

    def _admit(self, own: TrainerStep, batches: list[Any]) -> tuple[str | None, str | None]:
        """Check the rebatched step, if need be. Returns why no step can be rebatched, and why this one cannot."""
        trainer = self.trainer
        shadow = self.shadow
        self._train_mode()
        with shadow.active():
            shadow.refresh(together=True)
            if self._refusal and self._refusal[0] == shadow.generation:
                return self._refusal[1], None
            self._exclude(self._needing_a_budget() if balancing.is_on(trainer) else {})
            settings = stock.loss_settings(trainer)
            found = shadow.verdict(REBATCHED)
            if not all(ranks.gather(bool(found))):
                examples = rebatched.labelled(self._examples)
                keys = set(batches[0])
                if shadow.in_place:  # on the same batches, all ranks gather the same weights in the same order
                    examples, keys = ranks.gather((examples, keys))[0]
                trial = rebatched.StepTrial(trainer, own, keys, examples, shadow.in_place, self._metric_names)
                found = shadow.admit(REBATCHED, trial, max(map(len, examples)), rebatches=True, together=True)
                self._loss_settings = settings
                if found.failure and not found.inconclusive:
                    preface = "with a rebatched step in place of the trainer's, " if found.differs else ""
                    self._refusal = shadow.generation, f"{preface}{found.failure}"
                    return self._refusal[1], None
        assert found
        if found.inconclusive:
            return None, found.failure
        changed = "a setting of the loss has changed" if settings != self._loss_settings else None
        why = ranks.agreed(found.failure or changed)
        if not why and self._metric_names and not (self.metrics or shadow.in_place or self._has_patched_loss):
            self.metrics = TokenMetrics(trainer)
        return why, None

    def _rebatched_step(self, own: TrainerStep, model: Any, batches: list[Any], divisor: Any) -> Tensor:
        trainer = self.trainer
        shadow = self.shadow
        several = trainer.accelerator.num_processes > 1
        if not shadow.live:  # it has stepped down after a failure
            examples = rebatched.labelled(self._examples)
            trial = rebatched.StepTrial(trainer, own, set(batches[0]), examples, False, self._metric_names)
            found = shadow.verdict(REBATCHED) or shadow.admit(REBATCHED, trial, max(map(len, examples)), rebatches=True)
            if found.failure and several:
                raise RuntimeError(f"This rank cannot take the step that the others take: {found.failure}.")
            if found.failure:
                return torch.stack([self.dispatched.take(own, model, batch, divisor) for batch in batches]).sum()
        put_optimizer_in_train_mode(trainer)
        metrics = self.metrics and TokenMetrics(trainer)
        # A step that would pass the user's limit runs out of memory, and so steps down to a leaner setup.
        with shadow.active(), limited(trainer.args.device, self.winner.memory_limit_gb):
            assert shadow.live
            shadow.used = True
            loss = rebatched.run(
                trainer, shadow.live.applied, self._examples, divisor, trainer.accelerator.backward, metrics
            )
        if self.metrics and metrics:
            self.metrics.add(metrics, batches)
        if several:
            rebatched.average_gradients(self._weights)
        return loss

    @property
    def _has_patched_loss(self) -> bool:
        return bool(self.shadow.live and self.shadow.live.applied.external_loss)

    def _room(self, rebatches: bool) -> Room:
        """The memory for a setup that would take the place of the present one."""
        room = Room.beside(self.shadow.model, self.trainer.optimizer, rebatches, self.winner.memory_limit_gb)
        room.spare_bytes += self.shadow.live.applied.kept_bytes() if self.shadow.live else 0
        return room

    def _train_mode(self) -> None:
        """Put the model in train mode, as the trainer's own step does for each batch.

        That is slow, and needless if no flag has moved.
        """
        if self._train_flags != list(map(attrgetter("training"), self._modules)) or not self.shadow.live:
            self.trainer.model_wrapped.train()
            self._modules = modules_of(self.trainer.model)
            self._train_flags = list(map(attrgetter("training"), self._modules))

    def _exclude(self, groups: dict[str, str]) -> None:
        for shadow in self.shadows:
            shadow.exclude(self.refused | self._idle_generation(shadow) | groups)

    def _idle_generation(self, shadow: Shadow) -> dict[str, str]:
        generates = shadow is self.shadow and rollouts.calls_generate(self.trainer)
        return {"generation": NOTHING_GENERATES} if shadow.setup.generation.active and not generates else {}

    def _idle_fusion(self) -> dict[str, str]:
        has_only_optimizer = self.shadow.setup.fusion == Fusion(optimizer=True)
        return {"fusion": NOT_FUSED} if has_only_optimizer and not is_fused(optimizer_of(self.trainer)) else {}

    def _needing_our_batches(self, why: str) -> dict[str, str]:
        """The groups that the shadows do without under the trainer's step."""
        groups = self._needing_a_budget(always=True)
        if not self.shadow.setup.packed:  # a packed setup still removes the padding, inside the backbone
            groups["batching"] = why
        return groups

    def _needing_a_budget(self, always: bool = False) -> dict[str, str]:
        """Where the trainer sizes the micro-batches, its own checkpointing may be what makes them fit."""
        model = unwrapped(self.shadow.model)
        checkpointing = self.shadow.setup.checkpointing
        if self.winner.measured_with_own_step or (checkpointing.depends_on_size and not always):
            return {}
        is_on = getattr(model, "supports_gradient_checkpointing", False) and checkpoints_itself(model)
        if is_on and checkpointing.name != "full":
            return {"checkpointing": "without the token budget, the trainer's own checkpointing stays on"}
        return {}

    def _lost_without_our_loss(self) -> dict[str, str]:
        """The options that need a rebatched step, if there is none; or else the metrics that need the trainer's."""
        setup = self.shadow.setup
        groups = [group for group in self.shadow.groups if setup.options[group].depth is Depth.step]
        if self.cause:
            why = self.cause
            live = self.shadow.live
            kept = {"batching"} if setup.packed else set()
            refusal = self.dispatchers[0].merges and live and live.applied.merging and live.applied.merging.refusal
            if self.dispatched.merges:
                kept.add("budget")
            elif refusal:
                why = f"{why}, and {refusal}"
            own_loss = live and live.applied.own_loss
            if own_loss and own_loss.has_fused and not own_loss.logits_are_read:
                kept.update(LOSS_PARTS)
            groups = [group for group in groups if group not in kept]
            if live and live.applied.attends_by_bounds and not setup.packed:
                groups.append("attention")
        elif self.shadow.in_place:
            why = HEAD_IS_SHARDED
            groups = [group for group in groups if group in LOSS_PARTS]
        else:
            lost = sorted(self._metric_names.difference(REBATCHED_METRICS if self.metrics else ()))
            return {"metrics": f"a rebatched step does not record {', '.join(lost)}"} if lost and self.rebatches else {}
        return {group: f"{why} ({LOSS_PARTS[group]} only)" if group in LOSS_PARTS else why for group in groups}

    def _other_layout(self) -> dict[str, str]:
        """The launcher decides the layout, and the winner's memory may have been measured in another."""
        swept = self.winner.setup.parallel
        processes = self.trainer.accelerator.num_processes
        own = Strategy.fsdp if self.shadow.in_place else Strategy.ddp
        if swept.processes == 1 or (swept.strategy is own and processes > 1):
            return {}
        layout = f"{own} on {processes}" if processes > 1 else "one"
        return {"parallel": f"the winner has {swept.strategy} on {swept.processes} processes, and this job {layout}"}

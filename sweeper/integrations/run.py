"""One trainer's run under a winner: which options are on, and whose step each optimizer step is."""

import warnings
from collections import defaultdict
from contextlib import suppress
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import AutocastKwargs, send_to_device
from torch.utils.hooks import RemovableHandle

from sweeper.errors import BadInput, Unsupported
from sweeper.integrations import balancing, sharding, step
from sweeper.integrations import model as loaded
from sweeper.integrations.api import Applied, applied_before
from sweeper.integrations.backbone import Backbone
from sweeper.integrations.batches import NotUnderstood, reads_padding
from sweeper.integrations.startup import Findings, StartupCheck, attempt, failing
from sweeper.integrations.winner import warn_of_differences
from sweeper.models.structure import checkpoints_itself
from sweeper.models.traversal import foreign_hooks, modules_of
from sweeper.options.base import Depth
from sweeper.options.parallel import Strategy
from sweeper.records import Example

LOSS_PARTS = {"fusion": "the fused loss", "kernels": "Liger's cross entropy"}  # of groups whose other parts still run


class Run:
    def __init__(self, trainer: Any) -> None:
        """Apply all of the winner that can be applied. The first step decides what stays."""
        self.trainer, self.setup = trainer, trainer.winner.setup
        self.groups = list(loaded.options_of(self.setup))
        self.own_step: Any = None  # the trainer's training_step
        self.failed: dict[str, str] = {}  # of the groups that are left out, those that could not run under any step
        self.started = self.our_step = False
        self.fetched: list[Any] = []  # the batches of the coming optimizer step
        self.examples: list[list[Example]] = []  # the same, if our step takes them
        self.loss_settings: list[object] = []  # as they were at the first step
        self.metrics: step.TokenMetrics | None = None
        self.next_hook = -1  # torch's counter of hooks after our last step; while it stands, nobody has added one
        self.backbone, self.reported = Backbone(self._keeps_padding, keep_padding=True), set[str]()

        models = models_of(trainer)
        earlier = [applied_before(model, trainer.winner) for model in models]
        everyone = [applied or Applied(model, self.setup) for applied, model in zip(earlier, models, strict=True)]
        self.applied, self.live = everyone[0], [applied._live for applied in everyone]
        for applied in everyone:
            applied._live.model._sweeper = applied
            vars(applied._live).update(trainer._target_facts or {}, keep_trainable=bool(trainer.winner.script))
        self.sharded = sharding.shards(trainer)
        if self.sharded:  # it may be on no device yet, and too large for any, so options wait for the first step
            for live in self.live:
                live.device = trainer.args.device
                sharding.cast_before_sharding(live, self.setup.precision)
        elif not all(earlier):
            self.applied.left_out = self._install(self.groups, with_head=False)
        if not (self.live[0].caches_casts or trainer.accelerator.autocast_handler):
            trainer.accelerator.autocast_handler = AutocastKwargs(cache_enabled=False)
        if not earlier[0]:
            warn_of_differences(trainer.winner, self.live[0].model)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any) -> torch.Tensor:
        trainer, batches, self.fetched = self.trainer, self.fetched, []
        if not self.started:
            self.start(batches or [inputs])
        if batches:
            self._choose_step(batches)
        if not self.examples:
            self.backbone.keep_padding = reads_padding(inputs)
            try:
                return self.own_step(model, *send_to_device((inputs, num_items_in_batch), trainer.args.device))
            finally:
                self.backbone.keep_padding = True
        if not trainer.accelerator.sync_gradients:  # ours is one step for all of these batches, taken at the last
            return torch.zeros((), device=trainer.args.device)
        _train_mode(trainer, model)
        live = self.live[0]
        if self.sharded:
            batches = live.split(step.labelled(self.examples))
            self.backbone.keep_padding = False
            loss = sharding.run_batches(trainer, self.own_step, live, batches, num_items_in_batch)
            self.backbone.keep_padding = True
        else:
            loss = step.run(trainer, live, self.examples, num_items_in_batch, self.metrics)
            if trainer.accelerator.num_processes > 1:
                step.average_gradients(trainer.model)
        self.next_hook = RemovableHandle.next_id
        return loss

    def start(self, batches: list[Any]) -> None:
        """Run the start-up check, install what passed it, and say what did not."""
        left_out = {group: why for group, why in self.applied.left_out.items() if group == "precision"}
        _train_mode(self.trainer, self.trainer.model)
        if self.sharded:
            left_out |= sharding.obstacles(self.trainer, self.live[0], self.setup)
            with sharding.gathered_on_use(models_of(self.trainer)):
                self._check_and_install(sharding.of_first_rank(batches), left_out)
        else:
            for applied in self.live:
                applied.device = next(weight.device for weight in applied.model.parameters() if not weight.is_meta)
            self._check_and_install(batches, left_out)
        self._report()

    def _check_and_install(self, batches: list[Any], left_out: dict[str, str]) -> None:
        trainer, setup = self.trainer, self.setup
        for applied in self.live:  # which brings the trainer's own checkpointing back
            applied.undo(loaded.permanent(applied))
        groups = [group for group in self.groups if group not in left_out]
        found = StartupCheck(trainer, self.own_step, self.live, batches).run(groups)
        left_out |= found.left_out
        own_step = found.unchecked or found.own_step or left_out.get("precision")
        if found.unchecked and setup.packed:
            left_out["batching"] = found.unchecked
        unbounded = own_step or (balancing.is_on(trainer) and not setup.checkpointing.depends_on_size)
        if unbounded and not trainer.winner.measured_with_own_step and self._trainer_checkpoints_more():
            left_out["checkpointing"] = "without the token budget, the trainer's own checkpointing stays on"
        longest = max(batch["input_ids"].shape[-1] if "input_ids" in batch else 1 for batch in batches)
        our_loss = not (own_step or self.sharded)
        left_out |= self._install([group for group in groups if group not in left_out], our_loss, longest)
        for applied in self.live:
            applied.apply("backbone", self.backbone)

        self.started, self.our_step, self.hooks = True, not own_step, foreign_hooks(trainer.model)
        observable = our_loss and found.metrics and not self.live[0].external_loss
        self.metrics = self.metrics or (step.TokenMetrics(trainer) if observable else None)
        self.applied.left_out, self.failed = self._lost_with_our_step(own_step, found) | left_out, left_out
        self.applied.left_out |= self._other_layout()
        self.applied._checked = our_loss

    def _install(self, groups: list[str], with_head: bool, longest: int | None = None) -> dict[str, str]:
        """Install as many of the groups as work, and return the others with their causes."""

        def problem(some: list[str]) -> str | None:
            def work() -> str | None:
                for applied in self.live:
                    loaded.install(applied, self.setup, some, with_head and applied is self.live[0])
                self._hand_over_optimizer()
                return loaded.kernel_fault(self.live[0], longest) if longest else None

            return attempt(work)

        left_out = failing(groups, problem)
        if left_out and (why := problem([group for group in groups if group not in left_out])):
            raise BadInput(f"The winner cannot be applied to this model: {why}.")
        return left_out

    def on_new_optimizer(self) -> None:
        """Options take it before it loads a checkpoint. One that cannot is named at the first step."""
        with suppress(Unsupported):
            self._hand_over_optimizer()

    def _hand_over_optimizer(self) -> None:
        if optimizer := self.trainer.optimizer:
            self.live[0].take_optimizer(
                optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer
            )
            self.applied._has_optimizer = True

    def _trainer_checkpoints_more(self) -> bool:
        applied = self.live[0]
        return applied.causal_lm and checkpoints_itself(applied.model) and self.setup.checkpointing.name != "full"

    def _lost_with_our_step(self, why: str | None, found: Findings) -> dict[str, str]:
        """The options that need our step, if the trainer keeps its own; or else the metrics that need the trainer's."""
        if not (why or self.sharded):
            lost = sorted(found.metrics.difference(step.METRICS if self.metrics else ()))
            return {"metrics": f"our step does not record {', '.join(lost)}"} if lost else {}
        live, options = self.live[0], loaded.options_of(self.setup)
        groups = [group for group, option in options.items() if option.depth is Depth.step]
        if not why:
            groups, why = [group for group in groups if group in LOSS_PARTS], sharding.OWN_LOSS
        elif self.setup.packed:  # padding is still removed, inside the backbone
            groups.remove("batching")
        elif live.attends_by_bounds:
            groups.append("attention")
        return {group: f"{why} ({LOSS_PARTS[group]} only)" if group in LOSS_PARTS else why for group in groups}

    def _other_layout(self) -> dict[str, str]:
        """The launcher decides the layout, and the winner's memory may have been measured in another."""
        swept, ranks = self.setup.parallel, self.trainer.accelerator.num_processes
        own = Strategy.fsdp if self.sharded else Strategy.ddp
        if swept.processes == 1 or (swept.strategy is own and ranks > 1):
            return {}
        layout = f"{own} on {ranks}" if ranks > 1 else "one"
        return {"parallel": f"the winner has {swept.strategy} on {swept.processes} processes, and this job {layout}"}

    def _choose_step(self, batches: list[Any]) -> None:
        """Take this step only if all that the start-up check rested on still holds."""

        def read() -> None:
            any_new_hook = RemovableHandle.next_id != self.next_hook  # looking for them takes a tenth of a short step
            if any_new_hook and not foreign_hooks(self.trainer.model) <= self.hooks:
                raise NotUnderstood("the model has gained a hook")
            if any(step.users_code(self.trainer, hooks_too=any_new_hook)):
                raise NotUnderstood("a part of the step has been replaced")
            settings = step.loss_settings(self.trainer)
            self.loss_settings = self.loss_settings or settings
            if settings != self.loss_settings:
                raise NotUnderstood("a setting of the loss has changed")
            self.examples = step.read(batches, self.trainer.model)

        self.examples = []
        if self.our_step and (why := attempt(read)):
            self.examples = []
            self._once(f"The trainer takes a step itself, without the winner's token budget and fused loss: {why}.")
        elif self.metrics and self.our_step:
            masks = (batch.get("attention_mask", torch.ones_like(batch["input_ids"])) for batch in batches)
            self.metrics.tokens += sum(int(mask.sum()) for mask in masks)

    def _keeps_padding(self, why: str) -> None:
        self._once(f"A batch keeps its padding: {why}.")

    def _report(self) -> None:
        by_cause = defaultdict(list)
        for group, why in self.applied.left_out.items():
            if self.trainer.winner.left_out.get(group) != why:  # otherwise the winner was measured without it too
                by_cause[why].append(group)
        if by_cause:
            lines = (f"\n  {', '.join(groups)}: {why}" for why, groups in by_cause.items())
            self._once(f"Parts of the winner are left out, so that the training stays the same:{''.join(lines)}")

    def _once(self, message: str) -> None:
        if self.trainer.strict:
            raise BadInput(message)
        if message not in self.reported and self.trainer.is_world_process_zero():
            warnings.warn(message, stacklevel=2)
        self.reported.add(message)


def models_of(trainer: Any) -> list[Any]:
    """The model that is trained, and the frozen one that a preference trainer compares it with."""
    return [trainer.model, *filter(None, [getattr(trainer, "ref_model", None)])]


def _train_mode(trainer: Any, model: Any) -> None:
    """As the trainer's own step does. A schedule-free optimizer holds other weights for evaluation."""
    if not all(module.training for module in modules_of(model)):
        model.train()
    if callable(getattr(trainer.optimizer, "train", None)):
        trainer.optimizer.train()

"""The start-up check: which of a winner's options compute the same step as the user's trainer does by itself."""

import gc
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from copy import copy, deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from accelerate.utils import gather_object, send_to_device
from torch import Tensor
from torch.utils._pytree import tree_leaves

from sweeper.errors import BadInput, Unsupported, is_out_of_memory, summary
from sweeper.integrations import balancing, sharding, step
from sweeper.integrations import model as loaded
from sweeper.integrations.backbone import Backbone
from sweeper.integrations.batches import NotUnderstood, collated_like, reads_padding, shortened
from sweeper.integrations.log_probs import replaying
from sweeper.integrations.sandbox import Outcome, restoring
from sweeper.worker.randomness import coarse_dropout, generator_states
from sweeper.workloads.applied import AppliedSetup

Problem = Callable[[list[str]], str | None]  # what is wrong with running these option groups, if anything


class _OutOfMemory(Exception):
    """The check ran out of memory, which says nothing about an option."""


@dataclass
class Findings:
    left_out: dict[str, str] = field(default_factory=dict)  # the model options that failed, and why
    own_step: str | None = None  # why the trainer keeps its own step
    unchecked: str | None = None  # why nothing could be compared
    metrics: set[str] = field(default_factory=set)  # that the trainer's own step records


def failing(groups: Collection[str], problem: Problem) -> dict[str, str]:
    """The groups to leave out, and why: none if all work together, or else each that fails beside those before it."""
    left_out: dict[str, str] = {}
    if problem(list(groups)):
        kept: list[str] = []
        for group in groups:
            if why := problem([*kept, group]):
                left_out[group] = why
            else:
                kept.append(group)
    return left_out


def agreed(why: str | None) -> str | None:
    """The first reason that any rank has. Ranks that decided differently would wait for each other for ever."""
    return next(filter(None, gather_object([why])), None)


def attempt(work: Callable[[], str | None]) -> str | None:
    """What `work` finds wrong on any rank. An option may break a model in any way, so any error is a cause."""
    try:
        why = work()
    except (Unsupported, BadInput, NotUnderstood) as error:
        why = str(error)
    except Exception as error:
        why = "out of memory" if is_out_of_memory(error) else f"it fails with {summary(error)}"
    return agreed(why)


class StartupCheck:
    """Runs on batches that the trainer has already fetched, and leaves the trainer and its models as they were."""

    def __init__(self, trainer: Any, own_step: Any, live: list[AppliedSetup], batches: list[Any]) -> None:
        self.trainer, self.own_step, self.live, self.winner = trainer, own_step, live, trainer.winner.setup
        self.models = [trainer.model, *(applied.model for applied in live[1:])]
        self.tolerance = loaded.tolerance_for(live[0].model)
        self.found = Findings(own_step=step.why_own_step(trainer))
        self.examples: list[Any] = []
        self.slice = sorted(batches, key=_size)[:2]  # whole, unless they are understood
        why = attempt(lambda: self._shorten(batches))
        self.found.own_step = self.found.own_step or why

    def run(self, groups: list[str]) -> Findings:
        found, trainer = self.found, self.trainer
        self.divisor = trainer._get_num_items_in_batch(self.slice, trainer.args.device)
        if self.divisor is None:
            found.own_step = found.own_step or "the trainer's loss is no mean over a whole step's tokens"
        if rate := coarse_dropout(trainer.model):  # the comparison switches it off
            found.own_step = why = f"what {rate} drops depends on the batch"
            found.left_out = {"batching": why} if self.winner.packed else {}
        copy_weights = any(step.users_code(trainer))
        with loaded.suspended(self.live, self.models, copy_weights), balancing.amplified(trainer):
            try:
                self._compare([group for group in groups if group not in found.left_out])
            except _OutOfMemory:
                found.unchecked = "the start-up check ran out of memory"
        if torch.cuda.is_initialized():
            gc.collect()  # of what a failed pass left behind
            torch.cuda.empty_cache()
        return found

    def _compare(self, groups: list[str]) -> None:
        found = self.found
        if why := self._attempt(self._measure_own_step):
            found.unchecked = f"the trainer's own step could not be run in fp32 ({why})"
            return
        found.left_out |= failing(groups, lambda some: self._attempt(lambda: self._under_own_step(some)))
        kept = [group for group in groups if group not in found.left_out]
        if not found.own_step and agreed("drew" if self.drew_random_numbers else None):
            differs = self._attempt(lambda: self._outcome(self._own, seed=1).difference(self.true, self.tolerance))
            found.own_step = differs and "the trainer's step is random in other ways than dropout"
        if not found.own_step and (why := self._attempt(lambda: self._as_our_step(kept))):
            found.own_step = f"with our step in place of the trainer's, {why}"

    def _shorten(self, batches: list[Any]) -> None:
        """Two micro-batches of unequal size, so that a mean of their means would show."""
        examples = shortened(step.labelled(step.read(batches, self.trainer.model)))
        self.examples = [examples[:2], examples[2:]]
        self.slice = [collated_like(batches[0], part) for part in self.examples]

    def _measure_own_step(self) -> None:
        def own() -> Tensor:
            before = generator_states(self.trainer.args.device)
            loss = self._own()
            self.drew_random_numbers = generator_states(self.trainer.args.device) != before
            self.found.metrics = set(getattr(self.trainer, "_metrics", {}).get("train", ()))
            return loss

        with replaying(self.models) as self.log_probs:
            self.true = self._outcome(own)

    def _under_own_step(self, groups: list[str]) -> str | None:
        causes: list[str] = []
        with ExitStack() as stack:
            backbone = Backbone(causes.append)
            for applied in self.live:
                stack.enter_context(loaded.twin_of(applied, self.winner, groups, False)).apply("backbone", backbone)
            if "batching" in groups and self.winner.packed and any(map(reads_padding, self.slice)):
                return "tokens under a zero in the mask have labels"
            stack.enter_context(replaying(self.models, self.log_probs, exact=True))
            difference = self._outcome(self._own).difference(self.true, self.tolerance)
        return difference or next(iter(causes), None)

    def _as_our_step(self, groups: list[str]) -> str | None:
        trainer, sharded, causes = self.trainer, sharding.shards(self.trainer), list[str]()
        with loaded.twin_of(self.live[0], self.winner, groups, with_head=not sharded) as twin:
            work = partial(step.run, trainer, twin, self.examples, self.divisor)
            if sharded:
                twin.apply("backbone", Backbone(causes.append))
                batches = twin.split(step.labelled(self.examples))
                work = partial(sharding.run_batches, trainer, self.own_step, twin, batches, self.divisor)
            return self._outcome(work).difference(self.true, self.tolerance) or next(iter(causes), None)

    def _own(self) -> Tensor:
        trainer, total = self.trainer, torch.zeros(())
        for batch in self.slice:
            inputs = send_to_device(deepcopy(batch), trainer.args.device)  # a step may change its inputs
            total += self.own_step(trainer.model_wrapped, inputs, self.divisor).float().cpu()
        return total

    def _outcome(self, work: Callable[[], Tensor], seed: int = 0) -> Outcome:
        with _detached(self.trainer, micro_batches=len(self.slice)):
            return Outcome.of(work, self.models, seed)

    def _attempt(self, work: Callable[[], str | None]) -> str | None:
        if (why := attempt(work)) == "out of memory":
            raise _OutOfMemory
        return why


@contextmanager
def _detached(trainer: Any, micro_batches: int) -> Iterator[None]:
    """The trainer with copies of its counters and metrics, and cut off from its logs and from the other ranks."""
    accelerator, wrapped = trainer.accelerator, trainer.model_wrapped
    ddp = [wrapped] if isinstance(wrapped, torch.nn.parallel.DistributedDataParallel) else []
    with restoring([trainer, accelerator, *ddp]), ExitStack() as stack:
        vars(trainer).update({name: _copied(value) for name, value in vars(trainer).items() if "dataset" not in name})
        trainer.state, trainer.control = copy(trainer.state), copy(trainer.control)
        trainer.current_gradient_accumulation_steps, trainer.log = micro_batches, lambda *_, **__: None
        trainer.maybe_activation_offload_context = nullcontext()
        accelerator.native_amp, accelerator.scaler, accelerator.has_lomo_optimizer = False, None, False
        accelerator.gather = accelerator.gather_for_metrics = lambda value, *_, **__: value
        stack.callback(accelerator.gradient_state._set_sync_gradients, accelerator.sync_gradients)
        accelerator.gradient_state._set_sync_gradients(False)  # so the optimizer and the scheduler do not step
        for each in ddp:
            each.require_forward_param_sync = each.require_backward_grad_sync = False
        yield


def _copied(value: Any) -> Any:
    """A copy of plain containers and of the tensors in them. Anything else, such as a model, is shared."""
    if type(value) in (dict, defaultdict):
        (copied := copy(value)).update({key: _copied(item) for key, item in value.items()})
        return copied
    if type(value) is list:
        return list(map(_copied, value))
    return value.clone() if type(value) is Tensor else copy(value) if type(value) in (set, deque) else value


def _size(batch: Any) -> int:
    leaves = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
    return sum(leaf.numel() for leaf in leaves if isinstance(leaf, Tensor))

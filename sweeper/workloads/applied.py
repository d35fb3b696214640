"""A whole setup, applied to a task's model."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from sweeper.batching import prefixes
from sweeper.kernels.checks import KernelChecks
from sweeper.models.quantized import elements, forbid_repacking
from sweeper.models.structure import rope_switch
from sweeper.models.trace import Trace
from sweeper.options.base import Option
from sweeper.options.setup import ADAPTERS, ORDER, PLUGINS, PROBE, Setup
from sweeper.options.target import Change, Target
from sweeper.workloads.task import Loss, Task

# Tokens times a layer's weights, below which a GPU finishes the layer before Python has queued the next.
# On an H100 that is 4,500 to 7,000 tokens for the 100 million of a Qwen3-4B layer, depending on the host's processor.
BUSY_WORK = 5.6e11


class AppliedSetup(Target):
    setup: Setup

    def __init__(
        self, task: Task, model: Any, setup: Setup, device: torch.device, options: Mapping[str, Option], **facts: Any
    ) -> None:
        """Apply these options of the setup to `model` in place. `facts` are `Target`'s."""
        super().__init__(model, setup, device, has_autograd=task.has_autograd, **facts)
        self.task = task
        self.checks = KernelChecks()
        self.changes: dict[str, Change] = {}  # by group, in the order of application
        self.busy_tokens, self.rope_switch = 0, rope_switch(model) if self.causal_lm else None
        if task.has_autograd:
            forbid_repacking(model)
        if options:
            self.install(options)

    def install(self, options: Mapping[str, Option]) -> None:
        """Apply those of the options whose group has none yet, in order, or if one fails, none."""
        kept = list(self.changes)
        self.checks.probing = True
        try:
            for stage in ORDER:
                if stage == ADAPTERS:
                    self.task.apply(self)
                elif stage == PROBE:
                    self._probe([change for group, change in self.changes.items() if group not in kept])
                else:
                    for group in self.setup.plugins if stage == PLUGINS else [stage]:
                        if group not in kept:
                            self.apply(group, options.get(group))
        except BaseException:
            if not any(change.irreversible for group, change in self.changes.items() if group not in kept):
                self.undo(keep=kept)
            raise
        finally:
            self.checks.probing = False
        self.busy_tokens = busy_tokens(self.layers, self.device)

    def apply(self, group: str, option: Option | None) -> None:
        """Apply one option, in place of the group's last."""
        if group in self.changes:
            self.changes.pop(group).undo()
        if option and option.active:
            self.changes[group] = option.apply(self)

    def undo(self, keep: Collection[str] = ()) -> None:
        """Take the options back, the last first. Weights keep their values, and adapters stay."""
        for group in reversed([group for group in self.changes if group not in keep]):
            self.changes[group].undo()
            del self.changes[group]

    def leave_process(self) -> None:
        """Undo only what the options have changed outside the model, which is about to be dropped."""
        for change in reversed(self.changes.values()):
            change.leave_process()

    @property
    def proofs(self) -> list[str]:
        return [proof for change in self.changes.values() for proof in change.proofs]

    @property
    def pooled_bytes(self) -> int:
        return sum(change.pooled_bytes() for change in self.changes.values())

    @property
    def whole_replays(self) -> int:
        return sum(change.whole_replays() for change in self.changes.values())

    @property
    def host_bytes(self) -> int:
        return sum(change.host_bytes() for change in self.changes.values())

    def take_optimizer(self, optimizer: Any) -> None:
        """Let the options that act on an optimizer do so."""
        for change in self.changes.values():
            if change.take_optimizer:
                change.take_optimizer(optimizer)

    @property
    def layers(self) -> list[torch.nn.Module]:
        return self.task.layers(self.model)

    def tokens(self, batch: list[Any]) -> int:
        """The tokens that are computed for a micro-batch."""
        if self.shares_prefixes:
            return prefixes.computed_tokens([example.ids for example in batch])
        return self.setup.batching.tokens(batch)

    def split(self, step: list[Any], fill: bool = False) -> list[list[Any]]:
        if self.shares_prefixes and not (fill or self.rope_switch):
            return prefixes.split(step, self.budget)
        return self.setup.batching.split(step, self.budget, self.busy_tokens, fill, self.rope_switch)

    def copies_to_fill(self, examples: list[Any], step_tokens: int) -> int:
        """How many copies of these examples give each process its largest micro-batch."""
        copies = self.setup.batching.copies_to_fill(examples, min(self.budget, step_tokens))
        return math.ceil(copies * self.setup.parallel.processes)

    def worst_batches(self, lengths: list[Any], step_tokens: int) -> list[list[Any]]:
        """The heaviest micro-batches under the budget, and the heaviest that still escape checkpointing."""
        threshold = self.setup.threshold_tokens if self.setup.checkpointing.depends_on_size else None
        return self.setup.batching.heaviest(lengths, min(self.budget, step_tokens), threshold)

    def loss(self, examples: list[Any], step_terms: int, detailed: bool = False) -> Loss:
        """A micro-batch's loss over the whole step's terms, so that the objective does not depend on the split."""
        with self.autocast(), self.batch_of(self.tokens(examples)):
            share = partial(self.task.share, self.model, examples, step_terms, detailed)
            return self.fsdp(share) if self.fsdp else share()

    @contextmanager
    def batch_of(self, tokens: int) -> Iterator[None]:
        """Tell the options that a forward pass over this many tokens runs in this block."""
        with ExitStack() as stack:
            for change in self.changes.values():
                stack.enter_context(change.around_batch(tokens))
            yield

    def _probe(self, changes: list[Change]) -> None:
        if all(change.around_probe is nullcontext for change in changes):
            return
        self.trace = Trace()
        with ExitStack() as stack:
            for change in changes:
                stack.enter_context(change.around_probe())
            with self.autocast(), torch.no_grad(), self.trace:
                self.task.probe(self)


def busy_tokens(layers: list[torch.nn.Module], device: torch.device) -> int:
    """The fewest tokens in a micro-batch that keep the device busy."""
    if device.type != "cuda":
        return 0
    return int(BUSY_WORK / max(1, sum(map(elements, layers[0].parameters()))))


def backward_on_this_thread() -> AbstractContextManager[None]:
    """Run backward on the calling thread; autograd's worker thread adds up to 5% host time per micro-batch."""
    return torch.autograd.set_multithreading_enabled(False)

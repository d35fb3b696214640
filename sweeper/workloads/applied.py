"""A whole setup, applied to a task's model."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch

from sweeper.kernels.checks import KernelChecks
from sweeper.models.trace import Trace
from sweeper.options.base import Option
from sweeper.options.setup import ADAPTERS, ORDER, PLUGINS, PROBE, Setup
from sweeper.options.target import Change, Target
from sweeper.workloads.task import Loss, Task

# Tokens times a layer's weights, below which a GPU finishes the layer before Python has queued the next.
# On an H100 that is 4,500 to 7,000 tokens for the 100 million of a Qwen3-4B layer, depending on the host's processor.
BUSY_WORK = 5.6e11


class AppliedSetup(Target):
    def __init__(
        self, task: Task, model: Any, setup: Setup, device: torch.device, options: Mapping[str, Option], **facts: Any
    ) -> None:
        """Apply these options of the setup to `model` in place, or if one fails, none. `facts` are `Target`'s."""
        super().__init__(model, setup, device, has_autograd=task.has_autograd, **facts)
        self.task, self.checks, self.trace = task, KernelChecks(), Trace()
        self.changes: dict[str, Change] = {}  # by group, in the order of application
        self.checks.probing = True
        try:
            for stage in ORDER:
                if stage == ADAPTERS:
                    task.apply(self)
                elif stage == PROBE:
                    self._probe()
                else:
                    for group in setup.plugins if stage == PLUGINS else [stage]:
                        self.apply(group, options.get(group))
        except BaseException:
            if not any(change.irreversible for change in self.changes.values()):
                self.undo()
            raise
        self.checks.probing = False
        per_layer = sum(weight.numel() for weight in self.layers[0].parameters())
        self.busy_tokens = int(BUSY_WORK / max(1, per_layer)) if device.type == "cuda" else 0

    def apply(self, group: str, option: Option | None) -> None:
        """Apply one option, in place of the group's last."""
        if group in self.changes:
            self.changes.pop(group).undo()
        if option and option.active:
            self.changes[group] = option.apply(self)

    def undo(self) -> None:
        """Take every option back, the last first. Weights keep their values, and adapters stay."""
        for group in reversed(list(self.changes)):
            self.changes[group].undo()
            del self.changes[group]

    @property
    def proofs(self) -> list[str]:
        return [proof for change in self.changes.values() for proof in change.proofs]

    @property
    def layers(self) -> list[torch.nn.Module]:
        return self.task.layers(self.model)

    def tokens(self, batch: list[Any]) -> int:
        return self.setup.batching.tokens(batch)

    def split(self, step: list[Any], fill: bool = False) -> list[list[Any]]:
        return self.setup.batching.split(step, self.budget, self.busy_tokens, fill)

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
        tokens = self.tokens(examples)
        with self.autocast(), ExitStack() as stack:
            for change in self.changes.values():
                stack.enter_context(change.around_batch(tokens))
            return self.task.share(self.model, examples, step_terms, detailed)

    def _probe(self) -> None:
        with ExitStack() as stack:
            for change in self.changes.values():
                stack.enter_context(change.around_probe())
            with self.autocast(), torch.no_grad(), self.trace:
                self.task.probe(self)


def backward_on_this_thread() -> AbstractContextManager[None]:
    """Run backward on the calling thread; autograd's worker thread adds up to 5% host time per micro-batch."""
    return torch.autograd.set_multithreading_enabled(False)

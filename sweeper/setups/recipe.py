"""A whole setup on one model. The order in which options are applied is written here and in the task's `apply`."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from sweeper.records.config.setup import CheckpointMode, Layout, Setup
from sweeper.setups import budget, compiling, patch, precision
from sweeper.setups.checkpointing import Checkpointer
from sweeper.setups.stand_ins import StandIns
from sweeper.setups.trace import Trace
from sweeper.setups.widening import as_stored, widen_on_use
from sweeper.workloads.task import Loss, Task

# Tokens times a layer's weights, below which a GPU finishes the layer before Python has queued the next.
# On an H100 that is 4,500 to 7,000 tokens for the 100 million of a Qwen3-4B layer, by the host's processor.
BUSY_WORK = 5.6e11


class Recipe:
    def __init__(self, task: Task, model: Any, setup: Setup, device: torch.device, narrow: bool = False) -> None:
        """Change `model` in place. Its frozen weights must be marked already; if `narrow`, they stay as they are."""
        self.task, self.model, self.setup, self.device = task, model, setup, device
        self.budget = setup.budget_tokens
        self.proofs: list[str] = []
        self.stand_ins = StandIns()
        self.offload = False  # keep activations in the host's memory

        precision.set_tf32(setup.precision)
        precision.cast(model, setup.precision, device, frozen_too=not narrow)
        if narrow:
            widen_on_use(model, device)
        self.stand_ins.probing = True
        task.apply(self)
        precision.cast(model, setup.precision, device, frozen_too=False)
        if narrow:
            widen_on_use(model, device)  # again, for modules that a patch brought
        self.trace = Trace()
        with self.autocast(), torch.no_grad():
            task.probe(self)
        self.stand_ins.probing = False
        self.proofs.append(precision.prove(setup.precision, self.trace, device))
        per_layer = sum(weight.numel() for weight in task.layers(model)[0].parameters())
        self.busy_tokens = int(BUSY_WORK / max(1, per_layer)) if device.type == "cuda" else 0
        self.compiler = compiling.apply(task.layers(model), setup, task.has_autograd)
        self.checkpointer = Checkpointer(task.layers(model), setup)

    def split(self, step: list[Any], brimful: bool = False) -> list[list[Any]]:
        if self.setup.batching.layout is Layout.fixed:
            return budget.split_fixed(step, self.setup.batching.size)
        if brimful:
            return budget.split_brimful(step, self.budget, self.tokens)
        if self.setup.packed:
            return budget.split_packed(step, self.budget)
        return budget.split_padded(step, self.budget, self.busy_tokens)

    def copies_to_fill(self, step: list[Any], step_tokens: int) -> int:
        """How many times these examples must be taken for each process to meet its largest micro-batch."""
        if self.setup.batching.layout is Layout.fixed:
            share = self.setup.batching.size / len(step)
        else:
            share = min(self.budget, step_tokens) / self.tokens(step)
        return math.ceil(share * self.setup.parallel.processes)

    def tokens(self, batch: list[Any]) -> int:
        """Those that are computed, padding included."""
        return sum(map(len, batch)) if self.setup.packed else budget.padded_tokens(batch)

    def worst_batches(self, lengths: list[Any], step_tokens: int) -> list[list[Any]]:
        """The heaviest under the budget, and the heaviest that still escape checkpointing."""
        if self.setup.batching.layout is Layout.fixed:  # whatever joins the longest example is padded to it
            return [[lengths[-1], *[lengths[len(lengths) // 2]] * (self.setup.batching.size - 1)]]
        heaviest = budget.heaviest_packed if self.setup.packed else budget.heaviest_padded
        room, threshold = min(self.budget, step_tokens), self.checkpointer.threshold
        batches = heaviest(lengths, room)
        if self.setup.checkpointing.mode in (CheckpointMode.above, CheckpointMode.partial):
            batches += heaviest([example for example in lengths if len(example) <= threshold], min(room, threshold))
        return list(map(list, dict.fromkeys(map(tuple, batches))))

    def loss(self, examples: list[Any], step_terms: int, detailed: bool = False) -> Loss:
        """Dividing by the whole step's terms keeps the objective the same however the step is split."""
        self.checkpointer.begin(self.tokens(examples))
        with self.autocast(), torch.autograd.graph.save_on_cpu() if self.offload else nullcontext():
            return self.task.share(self.model, examples, step_terms, detailed)

    def autocast(self) -> torch.autocast:
        return precision.autocast(self.setup.precision, self.device)

    def apply_patch(self) -> None:
        if self.setup.kernels.patch:
            with as_stored(self.model):
                self.proofs.append(patch.apply(self.model, self.setup.kernels.patch))


def backward_on_this_thread() -> AbstractContextManager[None]:
    """Handing it to autograd's own thread costs the host up to 5% more time a micro-batch."""
    return torch.autograd.set_multithreading_enabled(False)

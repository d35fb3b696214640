"""A whole setup on one model. The order in which options are applied is written here and nowhere else."""

from collections.abc import Callable
from typing import Any

from sweeper.records.config import CheckpointMode, Setup
from sweeper.records.examples import Example
from sweeper.setups import attention, batching, budget, kernels, loss, patch, precision
from sweeper.setups.checkpointing import Checkpointer
from sweeper.setups.head import Head
from sweeper.setups.trace import Trace, probe_ids


class Recipe:
    def __init__(self, model: Any, setup: Setup, add_adapter: Callable[[Any], None]) -> None:
        """Change `model` in place. Its frozen weights must be marked already; `add_adapter` runs midway."""
        self.model = model
        self.setup = setup
        self.device = model.device
        self.budget = setup.budget_tokens
        self.proofs: list[str] = []
        self.own_loss = False

        precision.set_tf32(setup.precision)
        precision.cast(model, setup.precision, frozen_too=True)
        attention.apply(model, setup.attention)
        if setup.kernels.liger:
            self.proofs.append(kernels.apply_liger(model, setup.kernels.liger))
        self.head = self._read_head()
        if setup.kernels.patch:
            self._patch(setup.kernels.patch)
        add_adapter(model)
        precision.cast(model, setup.precision, frozen_too=False)
        self._prove_forward()
        self.checkpointer = Checkpointer(model, setup)

    def split(self, step: list[Example]) -> list[list[Example]]:
        return budget.split_padded(step, self.budget)

    def tokens(self, batch: list[Example]) -> int:
        return budget.padded_tokens(batch)

    def worst_batches(self, lengths: list[Example], step_tokens: int) -> list[list[Example]]:
        """The heaviest under the budget, and the heaviest that still escape checkpointing."""
        room = min(self.budget, step_tokens)
        batches = budget.heaviest(lengths, room)
        if self.setup.checkpointing.mode is CheckpointMode.above:
            kept = [example for example in lengths if len(example) <= self.checkpointer.threshold]
            batches += budget.heaviest(kept, min(room, self.checkpointer.threshold))
        return list(map(list, dict.fromkeys(map(tuple, batches))))

    def limit_tokens(self, tokens: int) -> None:
        """Save memory from now on: shrink micro-batches to this size, and checkpoint any that are larger."""
        self.budget = min(self.budget, tokens)
        self.checkpointer.limit(tokens)

    def loss(self, examples: list[Example], step_labels: int, by_token: bool = False) -> loss.Loss:
        """Dividing by the whole step's labels keeps the objective the same however the step is split."""
        batch = batching.pad(examples, self.device)
        self.checkpointer.begin(batch.tokens)
        with precision.autocast(self.setup.precision, self.device):
            if self.own_loss:
                return loss.models_own(self.head, batch, step_labels, by_token)
            return loss.chunked(self.head, batch, step_labels)

    def _read_head(self) -> Head:
        with precision.autocast(self.setup.precision, self.device):
            return Head(self.model)

    def _patch(self, name: str) -> None:
        before = patch.loss_entry_points(self.model)
        self.proofs.append(patch.apply(self.model, name))
        # The chunked loss would go around a patch to the model's own, and leave it unchecked.
        self.own_loss = patch.loss_entry_points(self.model) != before
        if self.own_loss:
            self.proofs.append("loss: the patch changed the model's own, so that is used, unchunked")
        else:
            self.head = self._read_head()

    def _prove_forward(self) -> None:
        with precision.autocast(self.setup.precision, self.device), Trace() as trace:
            self.model(input_ids=probe_ids(self.device), use_cache=False)
        self.proofs.append(precision.prove(self.setup.precision, trace, self.device))
        self.proofs.append(attention.prove(self.setup.attention, trace, bool(self.setup.kernels.patch)))

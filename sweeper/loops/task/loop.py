"""sweeper's own training step, which is both checked and timed."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sweeper.cell.loop import Arrangement, DummyBatch, Loop, MicroBatch, StepMetrics, Variant, terms_of, trainable
from sweeper.cell.optimizers import make_optimizers
from sweeper.cell.origins import Origins
from sweeper.config import Workload
from sweeper.records import Example, Speed, Steps, fingerprint
from sweeper.runtime import process
from sweeper.workloads.applied import AppliedSetup, backward_on_this_thread
from sweeper.workloads.task import Loss, digested


class TaskLoop(Loop):
    """The cell owns this model, so the setup's options are on the model itself."""

    def __init__(self, applied: AppliedSetup, workload: Workload, origins: Origins) -> None:
        self._applied = applied
        self.workload = workload
        self.model = applied.model
        self.origins = origins
        self.settings = workload.optimizer
        self.has_users_optimizer = bool(workload.optimizer._target_)
        self.scaler = applied.scaler
        self.weights = self.optimized_weights() if applied.has_autograd else {}
        self.reset_optimizers()
        self._startup_s: float | None = None

    @property
    def applied(self) -> AppliedSetup:
        return self._applied

    def optimized_weights(self) -> dict[str, nn.Parameter]:
        return trainable(self.model)

    def reset_optimizers(self) -> None:
        applied = self.applied
        self.optimizers = make_optimizers(
            self.weights, self.settings, applied.fused_optimizer, applied.sharded_optimizer
        )
        for optimizer in self.optimizers:
            applied.take_optimizer(optimizer)

    def plain_optimizers(self, weights: dict[str, Tensor]) -> list[torch.optim.Optimizer]:
        return make_optimizers(weights, self.settings)

    def step(self, examples: list[Any]) -> StepMetrics:
        shares = [loss.share for _, loss in self.each_backward(self.split(examples), terms_of(examples))]
        norm = self.clip()
        self.update()
        return StepMetrics(torch.stack(shares).sum(), norm)

    def split(self, examples: list[Any], fill: bool = False) -> list[MicroBatch]:
        """With `fill`, as few micro-batches as the budget allows, so that lengths mix."""
        return self.applied.split(examples, fill)

    def each_backward(
        self, batches: list[MicroBatch], terms: int, detailed: bool = False
    ) -> Iterator[tuple[MicroBatch, Loss]]:
        for index, batch in enumerate(batches):
            loss = self._backward(batch, terms, detailed, last=index == len(batches) - 1)
            yield batch, Loss(loss.share.detach(), loss.terms)
        self.finish_gradients()
        self._unscale()

    def traced_layers(self, examples: list[Any]) -> list[nn.Module]:
        """All layers, if it is known where each token lies in them."""
        unseen = self.applied.replays or self.applied.task.token_positions(examples) is None
        return [] if unseen else self.applied.layers

    def fingerprint(self, steps: Steps) -> str:
        seen = steps.check + steps.later
        return fingerprint(digested(self.applied.task, seen) if self.workload.own_task else seen)

    def later_arrangement(self, steps: Steps) -> Arrangement:
        return partial(self._repeated, self._most_tokens(steps))

    def variants(self, steps: Steps) -> dict[str, Variant]:
        """The gaps between them are coprime, in steps and in micro-batches, so no periodic refresh precedes all."""
        count = 2 + max(self.gather(len(self.split(steps.check))))
        topped_up = partial(self._topped_up, self._most_tokens(steps), len(steps.lengths[-1]))
        return {
            "after another of the same shape": Variant(1, partial(self.split, fill=True)),
            "in a full micro-batch": Variant(1, topped_up),
            "in several micro-batches": Variant(2, partial(self._accumulated, count)),
        }

    def model_examples(self, step: list[Any]) -> list[Any]:
        return step

    def model_loss(self, examples: list[Any]) -> Loss:
        return self.applied.loss(examples, terms_of(examples), detailed=True)

    def run_worst_batches(self, steps: Steps) -> None:
        batches = self.applied.worst_batches(steps.lengths, self.workload.step_tokens or 0)
        # The shortest goes first, so that the others meet gradients that are already there.
        self.backward([steps.lengths[:1], *batches])
        self.discard()  # every cell must go on from the same weights

    def longest_example(self, steps: Steps) -> Example | None:
        return steps.lengths[-1] if self.applied.causal_lm else None

    def computed_tokens(self, examples: list[Any]) -> int:
        return sum(map(self.applied.tokens, self.split(examples)))

    def step_flops(self, examples: list[Any]) -> float | None:
        return self.applied.task.step_flops(self.model, examples)

    def all_weights(self) -> Sequence[Tensor]:
        return list(self.model.parameters())

    def startup_s(self, steps: Steps, speed: Speed | None) -> float:
        """The process's age after the first checked step."""
        self._startup_s = self._startup_s or process.age_s()
        return self._startup_s

    def _backward(self, batch: MicroBatch, terms: int, detailed: bool, last: bool) -> Loss:
        loss = self.applied.loss(batch, terms, detailed)
        if loss.share.requires_grad:  # otherwise a stock trainer has run it, or the check will report no gradient
            with backward_on_this_thread():
                self.scaler.scale(loss.share).backward()
        return loss

    def _most_tokens(self, steps: Steps) -> int:
        """The tokens of the largest step. One ends at the nearest boundary between examples."""
        overshoot = len(steps.lengths[-1]) // 2 if self.applied.setup.runs_user_code else 0
        return (self.workload.step_tokens or 0) + overshoot

    def _repeated(self, tokens: int, examples: list[Any]) -> list[MicroBatch]:
        """Copies of the examples, until one more example would not fit in a micro-batch of this many tokens."""
        return self.split(examples * self.applied.copies_to_fill(examples, tokens), fill=True)

    def _accumulated(self, count: int, examples: list[Any]) -> list[MicroBatch]:
        """Split the examples into at least `count` micro-batches per process, of unequal sizes."""
        copies = math.ceil((count + 1) * self.applied.setup.parallel.processes / len(examples))
        batches = self.split(examples * copies, fill=True)
        if isinstance(batches[0], DummyBatch):
            return batches
        mine = [example for batch in batches for example in batch]
        return [[example] for example in mine[: count - 1]] + self.applied.split(mine[count - 1 :], fill=True)

    def _topped_up(self, tokens: int, longest: int, examples: list[Any]) -> list[MicroBatch]:
        """The first micro-batch is filled from the front with unlabelled examples, of at most `longest` tokens.

        The real examples then reach the last position of a packed row, or the last row of a padded batch.
        """
        applied = self.applied
        first, *others = self.split(examples, fill=True)
        room = min(applied.budget, tokens)
        gap = room - applied.tokens(first)
        if gap <= 0 or not applied.causal_lm or applied.setup.batching.name == "fixed" or isinstance(first, DummyBatch):
            return [first, *others]
        if applied.setup.packed:
            lengths = [min(longest, gap - start) for start in range(0, gap, longest)]
        else:
            rows = room // len(first[0])
            lengths = [min(longest, room // rows)] * (rows - len(first))
        fillers = [Example(np.resize(first[0].ids, length), np.zeros(length, np.bool_)) for length in lengths]
        return [fillers + first[::-1], *others]


class LoopWithoutAutograd(TaskLoop):
    """The loop of a task that defines `step`. Its named tensors take the place of gradients, and nothing is updated."""

    def __init__(self, applied: AppliedSetup, workload: Workload, origins: Origins) -> None:
        super().__init__(applied, workload, origins)
        self.scaler = torch.amp.GradScaler(applied.device.type, enabled=False)
        self.means: dict[str, Tensor] = {}

    def clip(self) -> Tensor:
        return torch.nn.utils.get_total_norm(self.means.values())

    def discard(self) -> None:
        self.means = {}

    def gradients(self) -> dict[str, Tensor]:
        return self.means

    def _backward(self, batch: MicroBatch, terms: int, detailed: bool, last: bool) -> Loss:
        task = self.applied.task
        with torch.no_grad(), self.applied.autocast():
            totals = task.step(self.applied.model, task.contents(batch))
            shares = {name: total.float() / terms for name, total in totals.items()}
        loss = shares.pop("loss", torch.zeros((), device=self.applied.device))
        for name, share in shares.items():
            self.means[name] = self.means.get(name, 0) + share
        return Loss(loss.sum(), None)

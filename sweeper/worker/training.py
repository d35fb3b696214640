"""The training step that is both checked and timed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from sweeper.config.workload import Optimizer
from sweeper.records.config.setup import Strategy
from sweeper.setups import precision
from sweeper.setups.recipe import Recipe, backward_on_this_thread
from sweeper.worker.optimizers import make_optimizers
from sweeper.workloads.adapter import trainable
from sweeper.workloads.task import Loss

T = TypeVar("T")
MicroBatch = list[Any]


@dataclass
class Vitals:
    """Left on the device: reading them would make the next step wait."""

    loss: Tensor
    grad_norm: Tensor


class Training:
    leads = True  # whether this process is the one that writes the cell's files

    def __init__(self, recipe: Recipe, settings: Optimizer) -> None:
        self.recipe, self.settings = recipe, settings
        self.weights = trainable(recipe.model) if recipe.task.has_autograd else {}
        shared_out = recipe.setup.parallel.strategy is Strategy.zero
        self.optimizers = make_optimizers(self.weights, settings, recipe.setup.fusion.optimizer, shared_out)
        self.scaler = precision.loss_scaler(recipe.setup.precision, recipe.device)
        self._unscaled = False

    def step(self, examples: list[Any]) -> Vitals:
        shares = [loss.share for _, loss in self.each_backward(self.split(examples), terms_of(examples))]
        norm = self.clip()
        self.update()
        return Vitals(torch.stack(shares).sum(), norm)

    def split(self, examples: list[Any], brimful: bool = False) -> list[MicroBatch]:
        """This process's micro-batches of a step."""
        return self.recipe.split(examples, brimful)

    def backward(self, batches: list[MicroBatch]) -> list[tuple[MicroBatch, Loss]]:
        return list(self.each_backward(batches, sum(map(terms_of, batches))))

    def each_backward(
        self,
        batches: list[MicroBatch],
        terms: int,
        detailed: bool = False,
        before: Callable[[MicroBatch], object] = len,
    ) -> Iterator[tuple[MicroBatch, Loss]]:
        """Leave the gradient of the mean over `terms` in the weights."""
        for index, batch in enumerate(batches):
            before(batch)
            loss = self._backward(batch, terms, detailed, last=index == len(batches) - 1)
            yield batch, Loss(loss.share.detach(), loss.terms)
        for optimizer in self._with_gradients():
            self.scaler.unscale_(optimizer)
            self._unscaled = True

    def clip(self) -> Tensor:
        """Returns the gradient's norm before."""
        return torch.nn.utils.clip_grad_norm_(self.weights.values(), self.settings.clip)

    def update(self) -> None:
        for optimizer in self._with_gradients():
            self.scaler.step(optimizer)
        self.discard()

    def discard(self) -> None:
        """End a step without changing a weight. After an overflow, this halves the loss scale."""
        if self._unscaled:
            self.scaler.update()
        self._unscaled = False
        for weight in self.weights.values():
            weight.grad = None

    def gradients(self) -> dict[str, Tensor]:
        return {name: weight.grad for name, weight in self.weights.items() if weight.grad is not None}

    def gather(self, value: T) -> list[T]:
        """From each of the cell's processes."""
        return [value]

    def _backward(self, batch: MicroBatch, terms: int, detailed: bool, last: bool) -> Loss:
        loss = self.recipe.loss(batch, terms, detailed)
        if loss.share.requires_grad:  # otherwise every gradient is missing, and the check says so
            with backward_on_this_thread():
                self.scaler.scale(loss.share).backward()
        return loss

    def _with_gradients(self) -> list[torch.optim.Optimizer]:
        return [
            optimizer
            for optimizer in self.optimizers
            if any(weight.grad is not None for group in optimizer.param_groups for weight in group["params"])
        ]


def terms_of(examples: list[Any]) -> int:
    return sum(example.labels for example in examples)

"""The training step that is both checked and timed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from sweeper.measure.optimizers import make_optimizers
from sweeper.records.config import Optimizer
from sweeper.setups import precision
from sweeper.setups.recipe import Recipe
from sweeper.workloads.adapter import trainable
from sweeper.workloads.task import Loss


@dataclass
class Vitals:
    """Left on the device: reading them would make the next step wait."""

    loss: torch.Tensor
    grad_norm: torch.Tensor


class Training:
    def __init__(self, recipe: Recipe, settings: Optimizer) -> None:
        self.recipe, self.settings = recipe, settings
        self.weights = trainable(recipe.model)
        self.optimizers = make_optimizers(self.weights, settings, fused=recipe.setup.fusion.optimizer)
        self.scaler = precision.loss_scaler(recipe.setup.precision, recipe.device)
        self._unscaled = False

    def step(self, examples: list[Any]) -> Vitals:
        shares = [loss.share for _, loss in self.backward(self.recipe.split(examples))]
        return Vitals(torch.stack(shares).sum(), self.update())

    def backward(self, batches: list[list[Any]], detailed: bool = False) -> list[tuple[list[Any], Loss]]:
        """Leave the gradient of these micro-batches' mean loss in the weights."""
        return list(self.each_backward(batches, detailed))

    def each_backward(
        self, batches: list[list[Any]], detailed: bool, before: Callable[[list[Any]], object] = len
    ) -> Iterator[tuple[list[Any], Loss]]:
        terms = sum(example.labels for batch in batches for example in batch)
        for batch in batches:
            before(batch)
            loss = self.recipe.loss(batch, terms, detailed)
            if loss.share.requires_grad:  # otherwise every gradient is missing, and the check says so
                self.scaler.scale(loss.share).backward()
            yield batch, Loss(loss.share.detach(), loss.terms)
        for optimizer in self._with_gradients():
            self.scaler.unscale_(optimizer)
            self._unscaled = True

    def update(self) -> torch.Tensor:
        """Returns the gradient's norm before clipping."""
        norm = torch.nn.utils.clip_grad_norm_(self.weights.values(), self.settings.clip)
        for optimizer in self._with_gradients():
            self.scaler.step(optimizer)
        self.discard()
        return norm

    def discard(self) -> None:
        """End a step without changing a weight. After an overflow, this halves the loss scale."""
        if self._unscaled:
            self.scaler.update()
        self._unscaled = False
        for weight in self.weights.values():
            weight.grad = None

    def gradients(self) -> dict[str, torch.Tensor]:
        return {name: weight.grad for name, weight in self.weights.items() if weight.grad is not None}

    def _with_gradients(self) -> list[torch.optim.Optimizer]:
        return [
            optimizer
            for optimizer in self.optimizers
            if any(weight.grad is not None for group in optimizer.param_groups for weight in group["params"])
        ]

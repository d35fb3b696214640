"""What one step of a script's own loop shows: its losses, and the gradients that its optimizers are given."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sweeper.cell.sketch import sketch
from sweeper.judge import distances
from sweeper.models.traversal import optimized_weights
from sweeper.records import BUCKETS, Sketches, Vector


class Recording:
    def __init__(self, weights: dict[str, Any], finds_noise: bool) -> None:
        """The reference `finds_noise`: how much of each gradient is only rounding."""
        self.weights = weights
        self.finds_noise = finds_noise
        self._loss = 0.0
        self._gradients = self._zeros()
        self._once = self._zeros()
        self._by_thirds = self._zeros()

    def before_backward(self, roots: Any) -> None:
        losses = [root for root in roots if isinstance(root, Tensor) and root.numel() == 1]
        self._loss += sum(loss.item() for loss in losses)
        if not (self.finds_noise and losses):
            return
        with suppress(RuntimeError):  # of reentrant checkpointing; nothing then counts as noise
            self._add_gradients(self._once, losses, divisor=1)
            self._add_gradients(self._by_thirds, losses, divisor=3)

    def after_update(self, optimizer: Any) -> None:
        """Record the gradients after the update, since only then has a closure run."""
        own = set(optimized_weights(optimizer))
        for name, weight in self.weights.items():
            if weight in own and weight.grad is not None:
                self._gradients[name] += sketch(name, weight.grad.to_dense())

    def sketches(self) -> Sketches:
        sizes = {name: weight.numel() for name, weight in self.weights.items()}
        return Sketches(self._loss, np.zeros(0, np.float32), self._gradients, sizes)

    def noise(self) -> dict[str, float]:
        return distances.rounding_noise(self._by_thirds, self._once)

    def _add_gradients(self, sums: dict[str, Vector], losses: list[Tensor], divisor: int) -> None:
        """A third of the loss changes every rounding of the backward pass, and no maths."""
        weights = {name: weight for name, weight in self.weights.items() if weight.requires_grad}
        shares = [loss / divisor for loss in losses]
        gradients = torch.autograd.grad(shares, list(weights.values()), retain_graph=True, allow_unused=True)
        for name, gradient in zip(weights, gradients, strict=True):
            if gradient is not None:
                sums[name] += divisor * sketch(name, gradient.to_dense())

    def _zeros(self) -> dict[str, Vector]:
        return {name: np.zeros(min(weight.numel(), BUCKETS)) for name, weight in self.weights.items()}

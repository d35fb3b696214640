"""The training step that is both checked and timed."""

import torch

from sweeper.records.config import Optimizer
from sweeper.records.examples import Example
from sweeper.setups import precision
from sweeper.setups.loss import Loss
from sweeper.setups.recipe import Recipe
from sweeper.workloads.adapter import trainable


class Training:
    def __init__(self, recipe: Recipe, settings: Optimizer) -> None:
        self.recipe = recipe
        self.clip = settings.clip
        self.weights = trainable(recipe.model)
        self.optimizer = torch.optim.AdamW(self.weights.values(), lr=settings.lr, weight_decay=settings.weight_decay)
        self.scaler = precision.loss_scaler(recipe.setup.precision, recipe.device)

    def step(self, examples: list[Example]) -> None:
        self.backward(self.recipe.split(examples))
        self.update()

    def backward(self, batches: list[list[Example]], by_token: bool = False) -> list[Loss]:
        """Leave the gradient of these micro-batches' mean loss in the weights."""
        labels = sum(example.labels for batch in batches for example in batch)
        losses = []
        for batch in batches:
            loss = self.recipe.loss(batch, labels, by_token)
            if loss.share.requires_grad:  # otherwise every gradient is missing, and the check says so
                self.scaler.scale(loss.share).backward()
            losses.append(Loss(loss.share.detach(), loss.by_token))
        if self.gradients():
            self.scaler.unscale_(self.optimizer)
        return losses

    def update(self) -> None:
        if self.gradients():
            torch.nn.utils.clip_grad_norm_(self.weights.values(), self.clip)
            self.scaler.step(self.optimizer)
            self.scaler.update()
        self.optimizer.zero_grad()

    def gradients(self) -> dict[str, torch.Tensor]:
        return {name: weight.grad for name, weight in self.weights.items() if weight.grad is not None}

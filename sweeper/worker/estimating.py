"""A step without autograd: the task's named tensors stand where gradients would, and nothing is updated."""

import torch
from torch import Tensor

from sweeper.config.workload import Optimizer
from sweeper.setups.recipe import Recipe
from sweeper.worker.training import MicroBatch, Training
from sweeper.workloads.task import Loss


class Estimating(Training):
    def __init__(self, recipe: Recipe, settings: Optimizer) -> None:
        super().__init__(recipe, settings)
        self.scaler = torch.amp.GradScaler(recipe.device.type, enabled=False)
        self.means: dict[str, Tensor] = {}

    def clip(self) -> Tensor:
        return torch.nn.utils.get_total_norm(self.means.values())

    def discard(self) -> None:
        self.means = {}

    def gradients(self) -> dict[str, Tensor]:
        return self.means

    def _backward(self, batch: MicroBatch, terms: int, detailed: bool, last: bool) -> Loss:
        task = self.recipe.task
        with torch.no_grad(), self.recipe.autocast():
            shares = {
                name: total.float() / terms
                for name, total in task.step(self.recipe.model, task.contents(batch)).items()
            }
        loss = shares.pop("loss", torch.zeros((), device=self.recipe.device))
        for name, share in shares.items():
            self.means[name] = self.means.get(name, 0) + share
        return Loss(loss.sum(), None)

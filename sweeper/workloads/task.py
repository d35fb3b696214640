"""What sweeper needs to know of a workload: the protocol that its own language model and a user's both follow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from sweeper.errors import BadInput

if TYPE_CHECKING:
    from sweeper.setups.recipe import Recipe


@dataclass
class Loss:
    share: Tensor  # a micro-batch's part of the step's mean loss
    terms: Tensor | None  # the losses that it sums, example after example


class Task:
    """Write `build`, `examples`, and one of `loss` and `step`. The constructor's keywords come from the config."""

    unit = "tokens"  # what `tokens` counts
    device = torch.device("cpu")  # set before `build`; micro-batches belong here

    def build(self) -> nn.Module:
        """The model, on any device. torch's generator is seeded, so every cell gets the same weights."""
        raise NotImplementedError

    def examples(self) -> Sequence[Any]:
        """The same ones in every process. torch's generator is seeded here too."""
        raise NotImplementedError

    def tokens(self, example: Any) -> int:
        """What an example costs. Steps, budgets and speeds are in this unit."""
        return len(example)

    def terms(self, example: Any) -> int:
        """How many terms an example adds to the loss. A step's loss is the mean over all of its terms."""
        return 1

    def loss(self, model: Any, examples: list[Any]) -> Tensor:
        """Of one micro-batch: its terms, example after example, or else their sum. Never their mean."""
        raise NotImplementedError

    def step(self, model: Any, examples: list[Any]) -> Mapping[str, Tensor]:
        """In place of `loss`, without autograd: named tensors to compare, each a sum over the examples."""
        raise NotImplementedError

    def layers(self, model: Any) -> list[nn.Module]:
        """What is compiled and checkpointed: by default the longest list of modules, or else the whole model."""
        lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
        return list(max(lists, key=len, default=[model]))

    # The rest is how sweeper drives a task. Only the built-in language model, which takes more options, changes it.

    def apply(self, recipe: "Recipe") -> None:
        """Apply the options that depend on the kind of model."""
        recipe.apply_patch()

    def probe(self, recipe: "Recipe") -> None:
        """Run a little, so that options can be seen to act."""
        with recipe.trace, torch.set_grad_enabled(self.has_autograd):
            (self.loss if self.has_autograd else self.step)(recipe.model, [self.examples_at[0]])

    def share(self, model: Any, batch: list[Any], step_terms: int, detailed: bool) -> Loss:
        loss, count = self.loss(model, self.contents(batch)).float(), sum(item.labels for item in batch)
        if loss.ndim and loss.numel() != count:
            raise BadInput(f"loss() gave {loss.numel()} terms for examples whose terms() add up to {count}.")
        return Loss(loss.sum() / step_terms, loss.detach().flatten() if loss.ndim else None)

    examples_at: Sequence[Any] = ()  # what `examples` gave

    def contents(self, batch: list[Any]) -> list[Any]:
        return [self.examples_at[item.index] for item in batch]

    @property
    def has_autograd(self) -> bool:
        return type(self).step is Task.step

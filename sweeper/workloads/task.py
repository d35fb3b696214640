"""What sweeper needs to know of a workload: the protocol that its own language model and a user's both follow."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

if TYPE_CHECKING:
    from sweeper.setups.recipe import Recipe


@dataclass
class Loss:
    share: Tensor  # a micro-batch's part of the step's mean loss
    terms: Tensor | None  # the losses that it sums, example after example


class Task:
    def layers(self, model: Any) -> list[nn.Module]:
        raise NotImplementedError

    def apply(self, recipe: "Recipe") -> None:
        raise NotImplementedError

    def probe(self, recipe: "Recipe") -> None:
        raise NotImplementedError

    def share(self, model: Any, examples: list[Any], step_terms: int, detailed: bool) -> Loss:
        raise NotImplementedError

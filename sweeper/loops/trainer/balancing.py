"""The routers' balancing loss in a rebatched step.

It is a statistic of each of the trainer's own batches. So those may share a micro-batch, but are never split.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sweeper.kernels.varlen import to_device
from sweeper.models.structure import backbone
from sweeper.options.budget import split_packed
from sweeper.records import Example

COEFFICIENT = "router_aux_loss_coef"
DEPENDS_ON_BATCH = "a router's balancing loss depends on the batch"


def is_on(trainer: Any) -> bool:
    config: Any = getattr(trainer.model, "config", None)
    settings = vars(config.get_text_config()) if hasattr(config, "get_text_config") else {}
    return bool(getattr(trainer, "aux_loss_enabled", False) or settings.get("output_router_logits"))


@contextmanager
def amplified(trainer: Any, model: Any) -> Iterator[None]:
    """Give the loss a coefficient of one, for the start-up check. At the usual thousandth, a fault in it would pass."""
    owners = (trainer, model, model.config.get_text_config()) if is_on(trainer) else ()
    with ExitStack() as stack:
        for owner in owners:
            if vars(owner).get(COEFFICIENT):
                stack.enter_context(patch.object(owner, COEFFICIENT, 1.0))
        yield


@dataclass
class _Batch:
    """One of the trainer's batches."""

    examples: list[Example]

    def __len__(self) -> int:
        return sum(map(len, self.examples))


class Balancing:
    """The balancing loss of one optimizer step."""

    def __init__(self, trainer: Any, model: Any, batches: list[list[Example]], ranks: int) -> None:
        """`ranks` is the factor by which the trainer makes up for DDP's mean."""
        self.model = model
        self.batches = list(map(_Batch, batches))
        self.config = self.model.config.get_text_config()
        if getattr(trainer, "aux_loss_enabled", False):  # TRL takes the mean over the batches, and Trainer the sum
            self.weight = getattr(trainer, COEFFICIENT) / len(batches)
        else:
            self.weight = getattr(self.config, COEFFICIENT) * ranks
        self.origins = {example: index for index, batch in enumerate(batches) for example in batch}
        self.losses: list[Tensor] = []  # of the trainer's batches
        self.router_logits: tuple[Tensor, ...] = ()

    def split(self, budget: int) -> list[list[Example]]:
        rows = ([example for batch in row for example in batch.examples] for row in split_packed(self.batches, budget))
        return [sorted(row, key=len, reverse=True) for row in rows]

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Take the routers' logits out of a forward pass, so that the model forms no loss of them."""

        def take(_: Any, __: Any, output: Any) -> None:
            self.router_logits = output.router_logits
            output.router_logits = None

        module = backbone(self.model)
        ask = {"output_router_logits": True}
        with (
            module.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | ask), with_kwargs=True),
            module.register_forward_hook(take),
        ):
            yield

    def share(self, row: list[Example], tokens: NDArray[np.int64]) -> Tensor:
        """This packed row's part of the step's loss, after its forward pass.

        `tokens` says where each example's are, so that a shared one counts once for each example that has it.
        """
        layers = self.router_logits
        self.router_logits = ()
        origins = np.repeat([self.origins[example] for example in row], list(map(len, row)))
        members = origins == np.unique(origins)[:, None]
        shares = [np.bincount(tokens, member / member.sum() / len(layers)) for member in members]
        means = to_device(np.array(shares, np.float32), layers[0].device)
        probabilities = torch.stack(layers).softmax(-1)
        chosen = probabilities.topk(self.config.num_experts_per_tok, sorted=False).indices
        loads = torch.zeros_like(probabilities).scatter_(-1, chosen, 1)
        load, probability = (means @ each.sum(0, dtype=torch.float32) for each in (loads, probabilities))
        losses = (load * probability).sum(1) * load.shape[1]
        self.losses.append(losses.detach())
        return self.weight * losses.sum()

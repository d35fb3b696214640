"""The cross entropy of a micro-batch, without ever holding all of its logits."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from sweeper.setups.batching import Batch
from sweeper.setups.head import Head

CHUNK = 2048  # labelled positions
IGNORED = -100


@dataclass
class Loss:
    share: torch.Tensor  # this micro-batch's part of the step's mean loss
    by_token: torch.Tensor | None


def chunked(head: Head, batch: Batch, step_labels: int) -> Loss:
    hidden = head.hidden_states(batch.inputs)[batch.positions]
    by_token = _by_token(head, hidden, batch.targets)
    return Loss(by_token.sum() / step_labels, by_token.detach())


def models_own(head: Head, batch: Batch, step_labels: int, by_token: bool) -> Loss:
    """For a model whose loss a patch has replaced. It is called the way that transformers' Trainer calls it."""
    ids = batch.inputs["input_ids"]
    labels = torch.full_like(ids, IGNORED)
    labels.view(-1)[batch.positions + 1] = batch.targets
    seen: list[Any] = []
    with head.model.get_decoder().register_forward_hook(lambda _, args, output: seen.append(output[0])):
        share = head.model(**batch.inputs, labels=labels, num_items_in_batch=step_labels, use_cache=False).loss
    if not by_token:
        return Loss(share.float(), None)
    with torch.no_grad():
        return Loss(share.float(), _by_token(head, seen[0].flatten(0, -2)[batch.positions], batch.targets))


def _by_token(head: Head, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    def cross_entropy(hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(head(hidden).float(), targets, reduction="none")

    chunks = zip(hidden.split(CHUNK), targets.split(CHUNK), strict=True)
    return torch.cat([checkpoint(cross_entropy, *chunk, use_reentrant=False) for chunk in chunks])

"""The cross entropy of a micro-batch, without ever holding all of its logits."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from sweeper.records.config.setup import LigerKernel, Setup
from sweeper.records.examples import IGNORED
from sweeper.setups.batching import Batch
from sweeper.setups.head import Head
from sweeper.workloads.task import Loss

CrossEntropy = Callable[[Tensor, Tensor], Tensor]  # of logits and targets, by token


def chunked(head: Head, batch: Batch, step_labels: int) -> Loss:
    hidden = head.hidden_states(batch.inputs)[batch.positions]
    by_token = _by_token(head, hidden, batch.targets)
    return Loss(by_token.sum() / step_labels, by_token.detach())


def fused(head: Head, batch: Batch, step_labels: int, cross_entropy: CrossEntropy) -> Loss:
    """Takes each chunk's gradient while its logits exist, which spares computing them a second time."""
    hidden = head.hidden_states(batch.inputs)[batch.positions]
    if not torch.is_grad_enabled():
        by_token = _by_token(head, hidden, batch.targets)
        return Loss(by_token.sum() / step_labels, by_token)
    weights = [weight for weight in head.linear.parameters() if weight.requires_grad]
    losses, to_hidden, to_weights = [], [], [torch.zeros_like(weight, dtype=torch.float32) for weight in weights]
    chunks = hidden.detach().requires_grad_().split(head.chunk)
    for rows, targets in zip(chunks, batch.targets.split(head.chunk), strict=True):
        by_token = cross_entropy(head(rows), targets)
        to_rows, *parts = torch.autograd.grad(by_token.sum(), [rows, *weights])
        losses.append(by_token.detach())
        to_hidden.append(to_rows)
        for total, part in zip(to_weights, parts, strict=True):
            total += part
    by_token = torch.cat(losses)
    total = _KnownGradient.apply(by_token.sum(), [torch.cat(to_hidden), *to_weights], hidden, *weights)
    return Loss(total / step_labels, by_token)


def cross_entropy_for(setup: Setup) -> tuple[CrossEntropy, str]:
    if LigerKernel.cross_entropy in setup.kernels.liger:
        from liger_kernel.transformers import LigerCrossEntropyLoss

        return LigerCrossEntropyLoss(reduction="none", loss_dtype=torch.float32, in_place=True), "Liger's"
    if setup.compiled:
        return torch.compile(_cross_entropy, dynamic=True), "a compiled"
    return _cross_entropy, "torch's"


def of_others(
    compute: Callable[[dict[str, Any]], Tensor], head: Head, batch: Batch, by_token: bool, autocast: Any = None
) -> Loss:
    """For a loss that a patch or a trainer computes from labels. Its terms are taken from the hidden states."""
    ids = batch.inputs["input_ids"]
    labels = torch.full_like(ids, IGNORED)
    labels.view(-1)[batch.positions + 1] = batch.targets
    seen: list[Any] = []
    with head.model.get_decoder().register_forward_hook(lambda _, args, output: seen.append(output[0].detach())):
        share = compute(batch.inputs | {"labels": labels})
    if not by_token:
        return Loss(share.float(), None)
    with torch.no_grad(), autocast or nullcontext():
        return Loss(share.float(), _by_token(head, seen[0].flatten(0, -2)[batch.positions], batch.targets))


def _by_token(head: Head, hidden: Tensor, targets: Tensor) -> Tensor:
    def of_chunk(hidden: Tensor, targets: Tensor) -> Tensor:
        return _cross_entropy(head(hidden), targets)

    chunks = zip(hidden.split(head.chunk), targets.split(head.chunk), strict=True)
    return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), targets, reduction="none")


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *_: Tensor) -> Tensor:
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        # In fp32, since a factor rounded to bf16 would bias every gradient of the step alike.
        return None, None, *(gradient.float().mul_(upstream) for gradient in gradients)

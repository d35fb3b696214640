"""Cross entropy over a language-model head, a chunk of rows at a time, so that the full logits never exist."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sweeper.kernels.recomputing import checkpoint

Head = Callable[[Tensor], Tensor]  # from hidden states to logits
CrossEntropy = Callable[[Tensor, Tensor], Tensor]  # from logits and targets to per-token losses


def plain(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), targets, reduction="none")


def in_fp64(logits: Tensor, targets: Tensor) -> Tensor:
    """Cross entropy in fp64, for a CPU's compiler, whose fp32 softmax rounds improbable tokens away."""
    return F.cross_entropy(logits.double(), targets, reduction="none").float()


def token_metrics(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's entropy, and whether its likeliest token is the target."""
    with torch.autocast(logits.device.type, enabled=False):  # which would make a copy in fp32
        log_probs = F.log_softmax(logits, -1)
        entropy = -log_probs.exp().mul_(log_probs).sum(-1, dtype=torch.float32)
    return entropy, (logits.argmax(-1) == targets).float()


def chunked(head: Head, hidden: Tensor, targets: Tensor, chunk: int, cross_entropy: CrossEntropy = plain) -> Tensor:
    """Per-token losses. Each chunk's logits are recomputed in the backward pass."""

    def of_chunk(hidden: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(head(hidden), targets)

    chunks = zip(hidden.split(chunk), targets.split(chunk), strict=True)
    return torch.cat([checkpoint(of_chunk, *each, use_reentrant=False) for each in chunks])


def fused(
    head: Head,
    hidden: Tensor,
    targets: Tensor,
    chunk: int,
    weights: Sequence[Tensor],
    cross_entropy: CrossEntropy,
    scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The summed loss, and the detached per-token losses. `weights` are the head's trainable tensors.

    Each chunk's gradient is taken while its logits exist, which saves recomputing them. In fp16 it must have the
    size that it would have in the backward pass: `scale` is the gradient that the sum is expected to get.
    """
    losses = []
    to_hidden = []
    to_weights = [torch.zeros_like(weight, dtype=torch.float32) for weight in weights]
    for rows, own_targets in zip(hidden.detach().requires_grad_().split(chunk), targets.split(chunk), strict=True):
        by_token = cross_entropy(head(rows), own_targets)
        to_rows, *parts = torch.autograd.grad(by_token.sum(), [rows, *weights], scale)
        losses.append(by_token.detach())
        to_hidden.append(to_rows)
        for total, part in zip(to_weights, parts, strict=True):
            total += part
    by_token = torch.cat(losses)
    return _KnownGradient.apply(by_token.sum(), [torch.cat(to_hidden), *to_weights], scale, hidden, *weights), by_token


class _KnownGradient(torch.autograd.Function):
    """Attaches gradients that are already computed to a scalar."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], scale: Tensor | None, *_: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        ctx.scale = scale
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        is_retained = torch._C._autograd._get_current_graph_task_keep_graph()
        # In fp32, since a factor rounded to bf16 would bias every gradient of the step alike.
        factor = upstream if ctx.scale is None else upstream / ctx.scale
        return None, None, None, *(each.to(torch.float32, copy=is_retained).mul_(factor) for each in ctx.saved_tensors)

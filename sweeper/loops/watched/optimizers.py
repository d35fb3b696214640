"""Stepping a script's own optimizer in one kernel. Between steps, its settings and its state are as they would be."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sweeper.options.target import noop

FUSABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)


def can_fuse(optimizer: Any) -> bool:
    """Whether it is torch's own, with nothing chosen about how it runs."""
    if type(optimizer) not in FUSABLE or optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return False
    groups = optimizer.param_groups
    is_open = all(group["fused"] is None and group["foreach"] is None for group in groups)
    is_plain = not any(
        group.get("capturable") or group["differentiable"] or torch.is_tensor(group["lr"]) for group in groups
    )
    weights = [weight for group in groups for weight in group["params"]]
    is_dense = all(type(each) is torch.nn.Parameter and each.is_floating_point() for each in weights)
    moments = ((weight, each) for weight in weights for each in optimizer.state.get(weight, {}).values())
    is_alike = all(_is_like(each, weight) for weight, each in moments if isinstance(each, Tensor) and each.ndim)
    return is_open and is_plain and is_dense and is_alike and len({weight.device for weight in weights}) == 1


def fuse(optimizer: Any) -> Callable[[], None]:
    """Call before a step. Returns the function to call after it."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    states = [optimizer.state[weight] for weight in weights if weight in optimizer.state]
    with_gradients = [weight for weight in weights if weight.grad is not None]
    is_sgd = type(optimizer) is torch.optim.SGD
    if not all(map(_suits, with_gradients)) or (is_sgd and len(states) not in (0, len(with_gradients))):
        return noop  # fused SGD needs momenta for all weights, or for none
    counts: list[Tensor] = [state["step"] for state in states if "step" in state]
    on_gpu = weights[0].is_cuda
    if counts and on_gpu:  # the fused kernel reads them there
        on_device = torch.stack(counts).float().pin_memory().to(weights[0].device, non_blocking=True)
        for state, count in zip(states, on_device.unbind(), strict=True):
            state["step"] = count
    own_counts = dict(zip(map(id, states), counts, strict=False))
    for group in optimizer.param_groups:
        group["fused"] = True

    def finish() -> None:
        for group in optimizer.param_groups:
            group["fused"] = None
        advanced = []
        if on_gpu and not is_sgd:
            for weight in weights:
                state = optimizer.state.get(weight)
                if state:
                    state["step"] = own_counts[id(state)] if id(state) in own_counts else torch.zeros(())
                    advanced += [state["step"]] * (weight.grad is not None)
        if advanced:
            torch._foreach_add_(advanced, 1)

    return finish


def _suits(weight: Tensor) -> bool:
    assert weight.grad is not None
    return not weight.grad.is_sparse and _is_like(weight.grad, weight)


def _is_like(tensor: Tensor, weight: Tensor) -> bool:
    """The fused kernel walks them together, element by element in memory."""
    return tensor.stride() == weight.stride() and tensor.dtype is weight.dtype

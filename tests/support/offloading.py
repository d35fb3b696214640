"""Checks of `offload` that run on a CPU, where copies stay on the host, and again on a GPU."""

from contextlib import contextmanager
from copy import deepcopy
from unittest.mock import patch

import torch

from sweeper.options.offload.optimizer import OffloadedOptimizer

SHAPES = [(96, 64), (5,), (64, 64), (200, 64), (64, 96)]


@contextmanager
def in_small_pieces():
    """So that tiny models have several blocks and buckets."""
    with (
        patch("sweeper.options.offload.inputs.BLOCK_BYTES", 2**12),
        patch("sweeper.options.offload.optimizer.BUCKET_ELEMENTS", 2**13),
    ):
        yield


def trained(make, device, offload, steps=range(4), start=None):
    """The weights, the optimizer and the number of calls of its hook, after seeded steps that skip one weight each."""
    torch.manual_seed(0)
    weights, calls = [torch.nn.Parameter(torch.randn(shape, device=device)) for shape in SHAPES], []
    optimizer = make(weights)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    if offload:
        OffloadedOptimizer(optimizer)
    if start:
        torch._foreach_copy_([weight.data for weight in weights], start[0])
        optimizer.load_state_dict(deepcopy(start[1].state_dict()))
    for step in steps:
        torch.manual_seed(step)
        for index, weight in enumerate(weights):
            weight.grad = None if index == step else torch.randn_like(weight)
        optimizer.step()
        schedule.step()
    return [weight.detach() for weight in weights], optimizer, len(calls)


def assert_steps_alike(make, device):
    with in_small_pieces():
        (expected, _, _), (weights, optimizer, calls) = (trained(make, device, offload) for offload in (False, True))
        resumed = trained(make, device, True, range(2, 4), start=trained(make, device, True, range(2)))[0]
    torch.testing.assert_close([weights, resumed], [expected, expected], rtol=0, atol=0)
    assert calls == 4
    large = [value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)]
    assert {value.device.type for value in large if value.numel() >= 4096} == {"cpu"}
    assert optimizer.offloaded.host_bytes >= sum(weight.numel() for weight in weights)
    return optimizer

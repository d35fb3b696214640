"""Steps of bitsandbytes' optimizers on weights of awkward sizes, with and without joined launches."""

from contextlib import nullcontext
from unittest.mock import patch

import bitsandbytes
import torch

from sweeper.loops.eight_bit import Joining

SHAPES = [(16, 256), (512, 16), (17, 257), (16, 512), (8,), (32, 256), (16, 256), (64, 256)]


def trained(make, device, joins, dtype=torch.float32):
    """Returns the weights as each step's hook saw them, with the last state; and the launches of the last step."""
    torch.manual_seed(0)
    weights = [torch.nn.Parameter(torch.randn(shape, device=device, dtype=dtype)) for shape in SHAPES]
    optimizer = make([{"params": weights[:5], "weight_decay": 0.1}, {"params": weights[5:]}], lr=0.01)
    seen = []
    optimizer.register_step_post_hook(lambda *_: seen.extend(weight.detach().clone() for weight in weights))
    joining, functional = Joining(), bitsandbytes.functional
    for step in range(4):
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        if step == 1:  # so that this one's count of steps lags
            weights[-1].grad = None
        with (
            patch.object(
                functional, "optimizer_update_8bit_blockwise", wraps=functional.optimizer_update_8bit_blockwise
            ) as launch,
            joining.during_step(optimizer) if joins else nullcontext(),
        ):
            optimizer.step()
    states = [value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)]
    return seen + states, launch.call_count


def assert_joined_alike(make, device, launches, dtype=torch.float32):
    (expected, _), (found, count) = (trained(make, device, joins, dtype) for joins in (False, True))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert count == launches

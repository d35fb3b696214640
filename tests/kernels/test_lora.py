"""Fused LoRA under dropout."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from sweeper.kernels import lora
from sweeper.kernels.checks import relative_error


@pytest.mark.parametrize("recomputed", [False, True])
def test_it_equals_its_plain_form_under_the_same_masks(recomputed):
    torch.manual_seed(0)
    weights, biases = torch.randn(2, 6, 10), torch.randn(2, 6)

    def run(function, x, downs, ups):
        layers = zip(weights, biases, downs, ups, strict=True)
        return torch.cat(function(x, lora.Projection(2.0, 0.3), *(each for layer in layers for each in layer)))

    fused = partial(run, lora.Fused.apply)
    fused = partial(checkpoint, fused, use_reentrant=False) if recomputed else fused
    inputs = torch.randn(9, 10), torch.randn(2, 3, 10), torch.randn(2, 6, 3)
    assert relative_error(fused, partial(run, lora.plain), inputs) < 1e-5


def test_each_adapter_drops_at_the_rate_by_itself_and_keeps_the_mean():
    torch.manual_seed(0)
    identity = torch.eye(100)
    layer = 0 * identity, None, identity, identity
    first, second = lora.Fused.apply(torch.ones(1000, 100), lora.Projection(1.0, 0.2), *layer, *layer)
    assert first.unique().tolist() == [0, 1.25]
    assert [first.mean(), second.mean(), (first * second).mean()] == pytest.approx([1, 1, 1], abs=0.01)

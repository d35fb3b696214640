"""Keeping frozen weights in bf16 and upcasting them on use."""

import pytest
import torch

from sweeper.cell.check import checked_step
from sweeper.models.upcasting import upcast_on_use


@pytest.mark.parametrize("name", ["qwen3", "gpt2", "moe"])
def test_weights_upcast_on_use_give_the_same_step_in_half_the_memory(lab, name):
    training, steps = lab.build(f"model={name}", "fusion=all")
    expected = checked_step(training, steps.check)
    training.discard()
    upcast_on_use(training.applied.model, training.applied.device)
    assert {weight.dtype for weight in training.applied.model.parameters() if not weight.requires_grad} == {
        torch.bfloat16
    }
    assert checked_step(training, steps.check).to_bytes() == expected.to_bytes()

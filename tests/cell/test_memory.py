"""Counting what a checkpointed setup would keep without checkpointing."""

import pytest
from torch.profiler import ProfilerActivity, profile

from sweeper.cell.memory import kept_gb_per_token
from sweeper.records import Example

DEEP = "model.shape.num_hidden_layers=8"  # so that the head, which is not counted, is a small part
SETUPS = (
    "fusion=none",
    "fusion=all batching=packed",
    "adapter=full precision=bf16",
    "quantization=nf4 fusion=all adapter.dropout=0.1",
    "model=moe batching=packed",
)


def allocated_gb(training, example, tokens):
    """By the allocator's own account, after a forward pass."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        loss = training.applied.loss([Example.all_labelled(example.ids[:tokens])], tokens)
    assert loss.share.requires_grad
    return sum(event.self_cpu_memory_usage for event in profiler.events()) / 1e9


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.slow
def test_it_is_what_the_setup_allocates_without_checkpointing(lab, setup):
    training, steps = lab.build(*setup.split(), DEEP, "checkpointing=full")
    counted = kept_gb_per_token(training, longest := steps.lengths[-1])
    assert all(weight.grad is None for weight in training.weights.values())

    training, _ = lab.build(*setup.split(), DEEP, "checkpointing=none")
    allocated_gb(training, longest, 8)
    measured = (allocated_gb(training, longest, 64) - allocated_gb(training, longest, 32)) / 32
    assert counted == pytest.approx(measured, rel=0.05)
    assert kept_gb_per_token(training, longest) is None

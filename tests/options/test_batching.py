"""Packed batches."""

import pytest
import torch


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gpt2"])
def test_a_packed_step_reads_no_value_back_from_the_device(lab, name):
    """Each such read would make Python wait for the GPU, and then the GPU for Python."""
    training, steps = lab.build(f"model={name}", "batching=packed", "fusion=all", "checkpointing=none")
    with torch.profiler.profile() as profiler:
        training.backward([steps.later])
    operations = {event.name for event in profiler.events()}
    assert "aten::mm" in operations
    assert not operations & {"aten::is_nonzero", "aten::nonzero", "aten::equal"}

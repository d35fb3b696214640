"""Counting the FLOPs of a step."""

import pytest
from checkpoints import build_model
from probes import example
from torch.utils.flop_counter import FlopCounterMode

from sweeper.models.flops import step_flops


@pytest.mark.parametrize(
    ("name", "widths"),  # of a head's keys and its values, summed over the layers
    [("llama", 2 * (8 + 8)), ("gemma4_text", 2 * (8 + 8) + 2 * (16 + 16)), ("deepseek_v3", 2 * (12 + 6)), ("rwkv", 0)],
)
def test_attention_is_counted_at_each_layers_own_width(name, widths):
    """Joining two examples of 8 tokens adds 64 pairs, at 6 operations for each of 4 heads, and one label."""
    model = build_model(name)
    joined, apart = step_flops(model, [16], 15), step_flops(model, [8, 8], 14)
    assert joined - apart == 64 * 6 * 4 * widths + 6 * model.get_output_embeddings().weight.numel()


@pytest.mark.parametrize("adapter", ["lora", "full"])
def test_flops_agree_with_torchs_own_count(lab, adapter):
    training, _ = lab.build(
        f"adapter={adapter}", "checkpointing=none", "fusion=loss", "model.shape.num_hidden_layers=16"
    )
    with FlopCounterMode(display=False) as counter:
        training.backward([[example(8)]])
    assert step_flops(training.applied.model, [8], 7) == pytest.approx(counter.get_total_flops(), rel=0.03)

"""offload and tiling, with real copies to the host."""

from functools import partial

import pytest
import torch
from lab import row
from offloading import assert_steps_alike
from probes import example

SHAPE = "num_hidden_layers=8", "hidden_size=1024", "intermediate_size=2048", "num_attention_heads=8", "vocab_size=2048"
MODEL = "device=cuda", "model=qwen3-4b", *(f"model.shape.{key}" for key in SHAPE)
FUSED = "batching=packed", "fusion=triton"


@pytest.mark.parametrize("name", ["foreach", "fused", "8-bit"])
def test_an_optimizer_steps_and_resumes_bit_for_bit(name):
    make = partial(torch.optim.AdamW, fused=name == "fused")
    assert_steps_alike(pytest.importorskip("bitsandbytes").optim.AdamW8bit if name == "8-bit" else make, "cuda")


@pytest.mark.ampere
def test_offloaded_inputs_give_the_same_gradient_in_less_memory(lab):
    def measure(mode):
        training, _ = lab.build(*MODEL, "batching=packed", "fusion=all", "deterministic=true", f"offload={mode}")
        training.backward([[example(300)]])
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        training.backward([[example(length)] for length in (12_000, 9_000, 12_000)])
        found = torch.cuda.max_memory_allocated() - before, training.gradients(), training.applied.host_bytes
        training.applied.undo()
        return found

    (kept, expected, _), (offloaded, gradients, on_host) = measure("none"), measure("activations")
    one_input = 12_000 * 1024 * 2
    torch.testing.assert_close(gradients, expected, rtol=0, atol=0)
    assert offloaded < kept - 5 * one_input
    assert 8 * one_input <= on_host < 12 * one_input


@pytest.mark.parametrize("workload", ["adapter=full", "quantization=nf4 optimizer=adamw-8bit adapter.dropout=0.05"])
def test_the_leanest_setup_is_equivalent(lab, workload):
    if "nf4" in workload:
        pytest.importorskip("bitsandbytes")
    lean = *FUSED, "offload=all", "tiling=mlp", "budget=8k"
    data = "data=benchmark", "data.max_length=5000", "step_tokens=8192", "adapter.rank=16"
    cell = row(lab.sweep(*MODEL, *workload.split(), *data, *lean, *(f"baseline.{word}" for word in lean)))
    assert (cell.verdict, cell.logic) == ("equivalent", "passed"), cell.reason
    assert cell.host_memory_gb > 0.1

"""Packing and splitting on families in which one example of a batch can affect another."""

import numpy as np
import pytest
import torch
from lab import row
from model_types import LENGTHS, TYPES, tiny_model, under
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from sweeper.errors import Unsupported
from sweeper.kernels.checks import KernelChecks
from sweeper.models.independence import require_packable
from sweeper.models.structure import rope_switch
from sweeper.options.target import Target
from sweeper.records import Example

LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}


@pytest.mark.parametrize("name", ["phimoe", "qwen2_moe", "qwen3_5_text", "qwen3_next"])
def test_packed_examples_have_the_losses_that_they_have_alone(name):
    model, examples = tiny_model(name).eval(), [Example.all_labelled(np.arange(3, length)) for length in (70, 40)]
    rows = [torch.from_numpy(example.ids).long() for example in examples]
    alone = [
        torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none") for ids in rows
    ]
    torch.testing.assert_close(under(model, "sdpa", "packed").loss(examples, 1, True).terms, torch.cat(alone))


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("name", ["lfm2", "mamba", "jamba"])  # Jamba's experts would hide a leak in their rounding
def test_state_that_crosses_examples_is_refused_without_a_reference(name, dtype):
    with pytest.raises(Unsupported, match="packed examples leak"):
        under(tiny_model(name), "eager", "packed", dtype)


def test_positions_that_the_model_counts_itself_are_refused():
    with pytest.raises(Unsupported, match="other positions"):
        under(tiny_model("bart"), "sdpa", "packed")


def test_a_loaded_model_stays_packable_when_a_trainer_switches_its_mode(tmp_path):
    """Where the `kernels` package is installed, transformers sets each layer's forward anew at such a switch."""
    tiny_model("qwen3_5_text").save_pretrained(tmp_path)
    applied = under(AutoModelForCausalLM.from_pretrained(tmp_path), "eager", "packed")
    require_packable(applied.model.train(), applied.device, applied.keywords)


def test_a_model_that_would_see_padding_is_refused():
    with pytest.raises(Unsupported, match="see those that follow"):
        under(tiny_model("cpmant"), "eager", "padded")


@pytest.mark.skipif("kolibri1_1" not in TYPES, reason="this transformers has no model that assumes left padding")
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_model_that_takes_a_masks_zeros_for_left_padding_gets_no_mask(dtype):
    under(tiny_model("kolibri1_1"), "sdpa", "padded", dtype)
    with pytest.raises(Unsupported, match="padding on its right"):
        under(tiny_model("kolibri1_1"), "sdpa", "fixed", dtype)


def test_the_probes_need_no_lm_head_and_leave_the_rng_and_the_mode():
    setup = under(tiny_model("llama"), "sdpa", "packed").setup
    model = tiny_model("mixtral", AutoModelForSequenceClassification, attention_dropout=0.5, router_jitter_noise=0.5)
    model.score.eval()
    target = Target(model, setup, torch.device("cpu"), checks=KernelChecks())
    before = torch.get_rng_state(), [module.training for module in model.modules()]
    setup.attention.apply(target)
    setup.batching.apply(target)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert [module.training for module in model.modules()] == before[1]


@pytest.mark.parametrize(("rope", "switch"), [("default", None), ("linear", None), ("dynamic", 256)])
def test_where_rope_switches(rope, switch):
    rope = {"rope_type": rope, "rope_theta": 1e4} | ({} if rope == "default" else {"factor": 2.0})
    assert rope_switch(tiny_model("llama", rope_parameters=rope)) == switch


def test_the_two_sides_of_longrope_are_batched_apart(lab):
    model = tiny_model("phi3", rope_parameters=LONGROPE, original_max_position_embeddings=29, initializer_range=0.2)
    model.save_pretrained(lab.path / "phi3")
    (lab.path / "lengths.csv").write_text(LENGTHS)
    data = "data=benchmark", f"data.lengths={lab.path / 'lengths.csv'}", "step_tokens=160"
    workload = lab.sweep(f"model={lab.path / 'phi3'}", *data, "batching=padded,packed,fixed")
    for layout in ("padded", "packed", "fixed"):
        assert row(workload, f"batching={layout}").verdict == "equivalent"
    assert any("above 29 tokens" in note for note in workload.notes)
    assert [list(map(len, batch)) for batch in under(model, "sdpa", "packed").split([range(30), range(29)])] == [
        [30],
        [29],
    ]

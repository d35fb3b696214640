"""Models that are built otherwise than Llama: each sweeps, or is refused with the cause."""

import pytest
import torch
from lab import DENSE, SMALL, row
from test_models import save
from transformers import AutoConfig, AutoModelForCausalLM

from sweeper.errors import BadInput
from sweeper.models.flops import step_flops
from sweeper.records import files
from sweeper.records.results import Result

HEADLESS = {"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": 260}
EXPERTS = {"intermediate_size": 48, "num_key_value_heads": 2, "num_local_experts": 4}
SHAPES = {
    # Its layers differ in the width of their heads, and the last two borrow their keys and values.
    "gemma4_text": DENSE
    | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 24}
    | {"global_head_dim": 16, "num_kv_shared_layers": 2}
    | {"vocab_size_per_layer_input": 260, "hidden_size_per_layer_input": 4},
    "llama4_text": DENSE | EXPERTS | {"intermediate_size_mlp": 48, "attention_chunk_size": 32},
    "phimoe": SMALL | EXPERTS,
    "rwkv": HEADLESS,
    "mamba": HEADLESS | {"state_size": 4},
    "deepseek_v3": SMALL
    | {"intermediate_size": 48, "num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8}
    | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6},
    "bert": SMALL | {"intermediate_size": 48},
    "gpt_neox": SMALL | {"intermediate_size": 48},  # causal, though its config has is_decoder=false
    "gemma3_text": DENSE,
    "llama": DENSE,
}


def build(name, **changes):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **SHAPES[name], **changes))


def checkpoint(lab, name, **changes):
    return f"model={save(build(name, **changes), lab.path / name)}"


@pytest.mark.parametrize("name", ["gemma4_text", "llama4_text", "phimoe", "rwkv"])
def test_it_sweeps_with_the_default_adapter(lab, name):
    cell = row(lab.sweep(checkpoint(lab, name), "checkpointing=none", "fusion=all", "step_tokens=100"))
    assert (cell.verdict, cell.logic) == ("equivalent", "passed"), cell.reason


def test_a_router_is_refused_as_a_target(lab):
    with pytest.raises(BadInput, match="'router' is a router"):
        lab.plan(checkpoint(lab, "phimoe"), "adapter.targets=[q_proj,router]")


def test_where_peft_refuses_the_default_targets_the_setting_is_named(lab):
    with pytest.raises(BadInput, match=r"adapter\.targets, from: .*in_proj"):
        lab.plan(checkpoint(lab, "mamba"))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("bert", {}),
        ("bert", {"is_decoder": True}),
        ("gpt_neox", {}),
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("llama", {"is_causal": False}),
    ],
)
def test_a_model_is_refused_if_and_only_if_it_looks_ahead(lab, name, changes):
    model = build(name, **changes).eval()
    first, second = (model(torch.tensor([[5, 6, last]])).logits[0, 0] for last in (7, 8))
    if torch.equal(first, second):
        assert lab.plan(checkpoint(lab, name, **changes)).prepared.model.layers == 2
    else:
        with pytest.raises(BadInput, match="see those that follow"):
            lab.plan(checkpoint(lab, name, **changes))


def test_a_shape_may_have_a_key_that_only_its_model_reads(lab):
    training, _ = lab.build("model=qwen2", "+model.shape.head_dim=16")
    assert training.applied.model.model.layers[0].self_attn.head_dim == 16


@pytest.mark.parametrize(("model", "key"), [("qwen2", "head_dims"), ("gpt2", "head_dim")])
def test_a_shape_may_have_no_key_that_would_do_nothing(lab, model, key):
    with pytest.raises(BadInput, match=f"Unknown key of a {model} shape '{key}'"):
        lab.plan(f"model={model}", f"+model.shape.{key}=16")


def test_an_encoder_decoder_is_refused(lab):
    lab.option("model", "bart", {"shape": {"model_type": "bart"}})
    with pytest.raises(BadInput, match="is an encoder-decoder"):
        lab.plan("model=bart")


@pytest.mark.parametrize(
    ("name", "widths"),  # of a head's keys and its values, summed over the layers
    [("llama", 2 * (8 + 8)), ("gemma4_text", 2 * (8 + 8) + 2 * (16 + 16)), ("deepseek_v3", 2 * (12 + 6)), ("rwkv", 0)],
)
def test_attention_is_counted_at_each_layers_own_width(name, widths):
    """Joining two examples of 8 tokens adds 64 pairs, at 6 operations for each of 4 heads, and one label."""
    model = build(name)
    joined, apart = step_flops(model, [16], 15), step_flops(model, [8, 8], 14)
    assert joined - apart == 64 * 6 * 4 * widths + 6 * model.get_output_embeddings().weight.numel()


@pytest.mark.parametrize(("reference", "others"), [("oom", "skipped"), ("cancelled", "pending")])
def test_cells_that_await_the_routing_of_a_failed_reference_say_so(lab, reference, others):
    place = lab.plan("model=moe").find("reference").id
    lab.folder.cell(place).path.mkdir(parents=True)
    files.write(lab.folder.cell(place).result, Result(reference))
    cell = row(lab.report())
    assert cell.status == others
    assert (f"has no result ({reference})" in cell.reason) == (others == "skipped")

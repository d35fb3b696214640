"""Loading models: each architecture and checkpoint sweeps, or is refused with the cause."""

import json

import pytest
import torch
from checkpoints import build_model, checkpoint_of, save
from lab import SHAPES, row
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from sweeper.errors import BadInput


@pytest.mark.parametrize("name", ["gemma4_text", "llama4_text", "phimoe", "rwkv"])
@pytest.mark.slow
def test_an_unusual_architecture_sweeps_with_the_default_adapter(lab, name):
    cell = row(lab.sweep(checkpoint_of(lab, name), "checkpointing=none", "fusion=all", "step_tokens=100"))
    assert (cell.verdict, cell.logic) == ("equivalent", "passed"), cell.reason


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
    model = build_model(name, **changes).eval()
    first, second = (model(torch.tensor([[5, 6, last]])).logits[0, 0] for last in (7, 8))
    if torch.equal(first, second):
        assert lab.plan(checkpoint_of(lab, name, **changes)).prepared.model.layers == 2
    else:
        with pytest.raises(BadInput, match="see those that follow"):
            lab.plan(checkpoint_of(lab, name, **changes))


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


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture
def checkpoint(tmp_path):
    return save(AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES["llama"])), tmp_path / "model")


def test_only_seeded_weights_are_called_random(lab, checkpoint):
    workload = lab.sweep(f"model={checkpoint}", "precision=bf16")
    assert row(workload).verdict == "equivalent"
    assert not any("random" in note for note in workload.notes)
    assert any("can hide faults" in note for note in lab.plan().prepared.notes)


def test_the_text_tower_of_a_multimodal_checkpoint(lab, tmp_path):
    text = {key: value for key, value in SHAPES["qwen3.5"].items() if key != "model_type"}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    whole = AutoModelForImageTextToText.from_config(
        AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    )
    training, _ = lab.build(f"model={save(whole, tmp_path / 'model')}")
    model = training.applied.model
    assert torch.equal(model.get_input_embeddings().weight, whole.get_input_embeddings().weight)
    assert not any("visual" in name for name, _ in model.named_parameters())


def test_remote_code_runs_only_when_asked_for(lab, checkpoint, tmp_path):
    ran = tmp_path / "ran"
    (checkpoint / "own.py").write_text(f"open({str(ran)!r}, 'w').close()\n{OWN_CODE}")
    config = json.loads((checkpoint / "config.json").read_text())
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    (checkpoint / "config.json").write_text(json.dumps(config | {"model_type": "own", "auto_map": classes}))
    with pytest.raises(BadInput, match="trust_remote_code=true"):
        lab.plan(f"model={checkpoint}")
    assert not ran.exists()
    assert lab.plan(f"model={checkpoint}", "model.trust_remote_code=true").prepared.model.layers == 2
    assert ran.exists()


@pytest.mark.parametrize(
    ("missing", "words"), [("model.safetensors", "has no weights"), ("config.json", "no config"), ("tok*", "tokenizer")]
)
def test_an_incomplete_folder_is_refused(lab, checkpoint, missing, words):
    for path in checkpoint.glob(missing):
        path.unlink()
    with pytest.raises(BadInput, match=words):
        lab.plan(f"model={checkpoint}")

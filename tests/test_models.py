"""Checkpoints in folders."""

import json

import pytest
import torch
from lab import SHAPES, row
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from sweeper.errors import BadInput
from sweeper.models.byte_tokenizer import byte_tokenizer

OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def save(model, folder):
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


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


def test_an_adapter_target_that_the_model_lacks_is_refused(lab):
    with pytest.raises(BadInput, match="Did you mean 'v_proj'"):
        lab.plan("adapter.targets=[q_proj,v_prj]")

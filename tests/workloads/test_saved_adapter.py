"""A PEFT adapter's folder as `model=`: its base model, with the adapter's own settings and weights."""

import json
from dataclasses import replace
from unittest import mock

import peft
import pytest
import torch
from checkpoints import build_model, save
from huggingface_hub.errors import RemoteEntryNotFoundError
from huggingface_hub.utils import filter_repo_objects
from lab import DENSE, Lab, row
from transformers import AutoConfig, AutoModelForImageTextToText

import sweeper
from sweeper.cli import main
from sweeper.errors import BadInput
from sweeper.models.byte_tokenizer import byte_tokenizer
from sweeper.workloads import fetch

IDS = torch.arange(3, 19)[None]
LORA = {"r": 2, "lora_alpha": 6, "target_modules": ["q_proj", "down_proj"]}
CONFIGS = {
    "some layers": peft.LoraConfig(**LORA, layers_to_transform=[1], rank_pattern={"q_proj": 3}, use_rslora=True),
    "DoRA": peft.LoraConfig(r=2, target_modules=r".*\.[kv]_proj", use_dora=True),
    "whole modules": peft.LoraConfig(**LORA, modules_to_save=["lm_head", "embed_tokens"], task_type="CAUSAL_LM"),
    "embeddings": peft.LoraConfig(r=2, target_modules=["embed_tokens", "lm_head", "q_proj"]),
    "IA3": peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
}


def saved(folder, config, base=None, vocabulary=None):
    """Save a base model and a trained adapter for it. Return the adapted model."""
    base = base or build_model("llama")
    base.name_or_path = base.config.name_or_path = str(save(base, folder / "base"))
    if vocabulary:
        base.resize_token_embeddings(vocabulary, mean_resizing=False)
    model = peft.get_peft_model(base, replace(config))
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(folder / "adapter")
    return model


def assert_same_model(training, original):
    model = training.applied.model
    torch.testing.assert_close(model(IDS).logits, original(IDS).logits)
    trained = [sum(w.numel() for w in each.parameters() if w.requires_grad) for each in (model, original)]
    assert trained[0] == trained[1]


@pytest.mark.parametrize("name", CONFIGS)
def test_a_cell_trains_the_model_that_peft_saved(lab, name):
    original = saved(lab.path, CONFIGS[name])
    assert_same_model(lab.build(f"model={lab.path / 'adapter'}", role="reference")[0], original)


@pytest.mark.parametrize(
    ("tied", "trained"),
    [
        (False, {}),
        (False, {"modules_to_save": ["lm_head"]}),
        (True, {"modules_to_save": ["lm_head", "embed_tokens"]}),
        (True, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (True, {"trainable_token_indices": [264, 265]}),
        (False, {"target_modules": ["embed_tokens", "lm_head"]}),
    ],
)
def test_added_tokens_come_with_the_adapters_own_tokenizer(lab, tied, trained):
    base, tokenizer = build_model("llama", tie_word_embeddings=tied), byte_tokenizer()
    original = saved(lab.path, peft.LoraConfig(**LORA | trained), base, vocabulary=272)
    tokenizer.add_tokens([f"<new{number}>" for number in range(8)])
    tokenizer.save_pretrained(lab.path / "adapter")
    (lab.path / "rows.jsonl").write_text('{"text": "a<new7>"}')
    training, steps = lab.build(f"model={lab.path / 'adapter'}", f"data={lab.path / 'rows.jsonl'}", role="reference")
    assert 265 in steps.check[0].ids
    assert_same_model(training, original)


def test_of_a_multimodal_models_adapter_the_text_tower_is_trained(lab):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("gemma3", text_config=DENSE, vision_config=vision | {"image_size": 32})
    original = saved(lab.path, peft.LoraConfig(**LORA), AutoModelForImageTextToText.from_config(config))
    training, _ = lab.build(f"model={lab.path / 'adapter'}", role="reference")
    torch.testing.assert_close(training.applied.model(IDS).logits, original(IDS).logits)


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("adapter"))
    original = saved(lab.path, CONFIGS["whole modules"])
    setups = "precision=fp32,bf16", "batching=packed", "fusion=all"
    return lab, original, lab.sweep(f"model={lab.path / 'adapter'}", *setups)


@pytest.mark.xdist_group("saved_adapter")
def test_it_sweeps_to_a_winner_that_exports_and_applies(swept, recwarn):
    lab, original, workload = swept
    assert {row(workload, f"precision={each}").verdict for each in ("fp32", "bf16")} == {"equivalent"}
    assert f"is trained on {lab.path / 'base'}" in (notes := " ".join(workload.notes))
    assert "They replace adapter.rank, adapter.alpha." in notes

    winner = sweeper.load_winner(lab.folder.path)
    adapter = winner.workload.adapter
    assert (adapter.rank, adapter.alpha, adapter.targets) == (2, 6, ["down_proj", "q_proj"])
    assert (winner.workload.model.path, adapter.path) == (str(lab.path / "base"), str(lab.path / "adapter"))
    assert main(["export", str(lab.folder.path), "--to", "trl"]) == 0
    sweeper.apply(original, winner).undo()
    assert not [warning for warning in recwarn if "another job" in str(warning.message)]


def test_a_16_bit_cell_starts_from_the_unrounded_weights(lab):
    original = saved(lab.path, CONFIGS["some layers"]).base_model.model
    training, _ = lab.build(f"model={lab.path / 'adapter'}", "precision=bf16")
    for name, weight in training.weights.items():
        assert torch.equal(weight, original.get_parameter(name))


def test_other_weights_make_another_workload_and_the_same_ones_do_not(lab):
    def identity():
        return lab.plan(f"model={lab.path / 'adapter'}").prepared.id

    model, first = saved(lab.path, CONFIGS["DoRA"]), identity()
    assert lab.plan(f"model={lab.path / 'base'}", f"adapter.path={lab.path / 'adapter'}").prepared.id == first
    next(weight for weight in model.parameters() if weight.requires_grad).data += 1
    model.save_pretrained(lab.path / "adapter")
    assert identity() != first


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"base_model_name_or_path": "/moved/base"}, r"(?s)is missing.*model=BASE adapter\.path="),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"task_type": "SEQ_CLS"}, "trained for SEQ_CLS.*sweeper tune"),
        ({"init_lora_weights": "pissa"}, "changes the base model"),
        ({"layer_replication": [[0, 2], [0, 2]]}, "layer_replication"),
        ({"r": 5}, "does not fit its base model.*size mismatch"),
        ({"target_modules": ["q_proj"]}, "have no place there"),
        ({"target_modules": ["q_proj", "down_proj", "v_proj"]}, "lacks 4 of the tensors"),
        ({"peft_type": "UNHEARD_OF"}, "PEFT cannot read"),
    ],
)
def test_an_adapter_that_cannot_be_trained_as_saved_is_refused(lab, change, words):
    saved(lab.path, peft.LoraConfig(**LORA))
    path = lab.path / "adapter" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(BadInput, match=words):
        lab.plan(f"model={path.parent}")


def test_an_adapter_on_the_hub_is_fetched_though_it_has_no_config_json(lab, monkeypatch):
    def no_such_file(url):
        raise RemoteEntryNotFoundError(url, response=mock.MagicMock())

    def download(name, revision, local_files_only, allow_patterns, ignore_patterns):
        assert (name, local_files_only) == ("org/lora", False)
        files = filter_repo_objects((path.name for path in folder.iterdir()), allow_patterns=allow_patterns)
        assert set(files) == {"adapter_config.json", "adapter_model.safetensors"}
        return folder

    saved(lab.path, peft.LoraConfig(**LORA))
    folder = lab.path / "adapter"
    monkeypatch.setattr(fetch, "get_hf_file_metadata", no_such_file)
    monkeypatch.setattr(fetch, "snapshot_download", download)
    assert lab.plan("model=org/lora").prepared.workload.adapter.path == str(folder)


def test_other_refusals(lab):
    saved(lab.path, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(BadInput, match=r"PROMPT_TUNING.*sweeper tune"):
        lab.plan(model := f"model={lab.path / 'adapter'}")
    saved(lab.path, peft.LoraConfig(**LORA))
    with pytest.raises(BadInput, match="adapter=full trains no adapter"):
        lab.plan(model, "adapter=full")
    with pytest.raises(BadInput, match=r"adapter\.path needs a folder"):
        lab.plan(f"adapter.path={lab.path / 'adapter'}")
    (weights := lab.path / "adapter" / "adapter_model.safetensors").write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(BadInput, match="damaged or cut short"):
        lab.plan(model)
    weights.unlink()
    with pytest.raises(BadInput, match="has no weights"):
        lab.plan(model)

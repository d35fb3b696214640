"""Multimodal checkpoints, and models that the Hub holds back."""

import pytest
import torch
from huggingface_hub.errors import GatedRepoError
from model_types import LENGTHS, tiny_model
from transformers import AutoModelForImageTextToText

from sweeper.config import Model
from sweeper.errors import BadInput
from sweeper.models.multimodal import text_tower
from sweeper.workloads import fetch


@pytest.mark.parametrize("adapter", ["lora", "full"])
@pytest.mark.parametrize("name", ["gemma3", "mistral3", "qwen3_vl"])
def test_only_the_text_tower_is_loaded_and_all_that_trains_gets_a_gradient(lab, name, adapter):
    whole, ids = tiny_model(name, AutoModelForImageTextToText).eval(), torch.arange(20, 60)[None]
    whole.save_pretrained(lab.path / name)
    (lab.path / "lengths.csv").write_text(LENGTHS)
    data = "data=benchmark", f"data.lengths={lab.path / 'lengths.csv'}"
    training, steps = lab.build(f"model={lab.path / name}", *data, f"adapter={adapter}", "batching=packed")
    model = training.applied.model
    assert not any(word in key for key in model.state_dict() for word in ("vision", "visual", "projector"))
    if adapter == "full":
        torch.testing.assert_close(model(ids).logits, whole(ids).logits)
    training.backward([steps.check])
    assert training.gradients().keys() == training.weights.keys()


@pytest.mark.parametrize("name", ["git", "phi4_multimodal"])
def test_encoders_inside_the_decoder_are_dropped_too(name):
    whole, ids = tiny_model(name).eval(), torch.arange(20, 60)[None]
    logits, tower = whole(ids).logits, text_tower(whole)
    assert not any(word in key for key in tower.state_dict() for word in ("image_encoder", "img_processor", "encoders"))
    assert torch.equal(tower(ids).logits, logits)


def test_a_gated_model_says_how_to_get_access(monkeypatch):
    class Gated(GatedRepoError):
        __init__ = Exception.__init__  # the real one takes a response, whose class varies by version

    def refuse(url):
        raise Gated("401 Client Error.\n\nPlease log in.")

    def not_cached(*args, local_files_only, **options):
        assert local_files_only
        raise FileNotFoundError

    monkeypatch.setattr(fetch, "get_hf_file_metadata", refuse)
    monkeypatch.setattr(fetch, "snapshot_download", not_cached)
    with pytest.raises(BadInput, match=r"Accept its terms at huggingface\.co/org/name, .*login.* HF_TOKEN"):
        fetch.fetch(Model("org/name"), [], weights=True)

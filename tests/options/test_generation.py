"""generation=graphs gives the tokens of the model's own `generate`, for the same seed."""

from functools import cache, partial
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import adapted, bare, batch_shapes
from transformers import TextStreamer

from sweeper.options.generation import decoder as decoding
from sweeper.options.generation import probe, sampling
from sweeper.options.generation.decoder import Decoder

CPU = torch.device("cpu")
WINDOW = {"sliding_window": 5}
FAMILIES = {
    "llama": {},
    "qwen3": {"head_dim": 8},
    "mistral": WINDOW,
    "gemma3_text": WINDOW | {"head_dim": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {},
    "gpt2": {},
}


@cache
def decoder_of(family):
    torch.manual_seed(0)
    model = adapted(bare(family, **FAMILIES[family])).eval().get_base_model()
    return Decoder(model, CPU)


def left_padded(prompts):
    width = max(map(len, prompts))
    mask = torch.tensor([[0] * (width - len(each)) + [1] * len(each) for each in prompts])
    ids = torch.tensor([[0] * (width - len(each)) + each for each in prompts])
    return {"input_ids": ids, "attention_mask": mask}


def both(decoder, **arguments):
    results = []
    for generate in (decoder.module.generate, partial(sampling.generate, decoder, decoder.module.generate)):
        torch.manual_seed(0)
        results.append(generate(**arguments, pad_token_id=0).tolist())
    return results


@pytest.mark.parametrize(
    "family", [*sorted(FAMILIES.keys() - {"gpt2"}), pytest.param("gpt2", marks=pytest.mark.newest)]
)
def test_the_logits_are_the_models_own(family):
    decoder, sample = decoder_of(family), torch.arange(10, 50)
    own = probe.observe(decoder.module.generate, sample)
    ours = probe.observe(partial(sampling.generate, decoder, decoder.module.generate), sample)
    assert ours.tokens.tolist() == own.tokens.tolist()
    torch.testing.assert_close(ours.logits, own.logits, rtol=0, atol=1e-4)


@settings(max_examples=25)
@given(
    prompts=st.lists(st.lists(st.integers(3, 5), min_size=1, max_size=9), min_size=1, max_size=5),
    sampling_settings=st.fixed_dictionaries(
        {"max_new_tokens": st.integers(1, 20), "do_sample": st.booleans()},
        optional={
            "temperature": st.just(0.7),
            "top_k": st.integers(1, 50),
            "repetition_penalty": st.just(1.3),
            "min_new_tokens": st.just(1),
            "eos_token_id": st.just(list(range(100, 140))),
        },
    ),
    family=st.sampled_from(["llama", "mistral"]),
)
def test_the_tokens_are_the_same_while_the_cache_is_reused_and_grows(prompts, sampling_settings, family):
    with patch.object(decoding, "SHORTEST", 4), patch.object(Decoder, "first_tokens", 2):
        own, ours = both(decoder_of(family), **left_padded(prompts), **sampling_settings)
    assert ours == own


def test_each_distinct_prompt_is_read_once():
    decoder, prompts = decoder_of("llama"), [[5, 6, 7], [8, 9]] * 4
    with batch_shapes() as shapes:
        sampling.generate(decoder, decoder.module.generate, **left_padded(prompts), max_new_tokens=2, pad_token_id=0)
    assert shapes == [(1, 5), (8, 1)]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"return_dict_in_generate": True}, "return_dict_in_generate"),
        ({"streamer": TextStreamer(None)}, "streamer"),
        ({"position_ids": torch.tensor([[3, 4]])}, "position_ids"),
        ({"attention_mask": torch.tensor([[1, 0]])}, "not padded on the left"),
    ],
)
def test_what_it_cannot_honour_is_refused_before_anything_is_drawn(arguments, cause):
    decoder = decoder_of("llama")
    before = torch.get_rng_state()
    with pytest.raises(sampling.NotHonoured, match=cause):
        sampling.generate(decoder, decoder.module.generate, torch.tensor([[5, 6]]), max_new_tokens=2, **arguments)
    assert torch.equal(torch.get_rng_state(), before)

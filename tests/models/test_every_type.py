"""A seeded sample of transformers' causal LM types. tests/checks/every_model_type.py runs them all."""

import random

import pytest
from model_types import FINE, SETUPS, TYPES, survey

# Each type has its own draw, so that a new release of transformers changes the sample little.
SAMPLE = sorted(TYPES, key=lambda name: random.Random(name).random())[:4]
OPTIONS = {option for setup in SETUPS for option in setup}
# These ask nothing of a model but that it trains.
UNIVERSAL = ("baseline", "batching=fixed", "attention=eager", "precision=bf16", "budget=128")


@pytest.mark.parametrize("model_type", ["mistral", "olmo2"])
def test_every_option_is_equivalent_on_an_ordinary_type(lab, model_type):
    assert survey(lab, model_type) == dict.fromkeys(["baseline", *OPTIONS], ("equivalent", None))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", SAMPLE)
def test_each_option_is_equivalent_or_unsupported_with_a_reason(lab, model_type):
    outcomes = survey(lab, model_type)
    if "model" in outcomes and outcomes["model"][0] == "unbuilt":
        pytest.skip(f"transformers cannot train the tiny model: {outcomes['model'][1]}")
    assert outcomes.keys() >= OPTIONS, outcomes
    for option, (outcome, reason) in outcomes.items():
        assert outcome in (("equivalent",) if option in UNIVERSAL else FINE), (option, reason)
        assert reason or outcome == "equivalent"

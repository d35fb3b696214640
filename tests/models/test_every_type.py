"""A seeded sample of transformers' causal LM types. scripts/check-model-types.py runs them all."""

import random

import pytest
from model_types import FINE, TYPES, survey

# Each type has its own draw, so that a new release of transformers changes the sample little.
SAMPLE = sorted(TYPES, key=lambda name: random.Random(name).random())[:4]


@pytest.mark.parametrize("model_type", SAMPLE)
def test_each_option_is_equivalent_or_unsupported_with_a_reason(lab, model_type):
    outcomes = survey(lab, model_type)
    if "model" in outcomes and outcomes["model"][0] == "unbuilt":
        pytest.skip(f"transformers cannot train the tiny model: {outcomes['model'][1]}")
    for option, (outcome, reason) in outcomes.items():
        assert outcome in (*FINE, "refused"), (option, reason)
        assert reason or outcome == "equivalent"

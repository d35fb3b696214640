"""A winner is fitted to the device and the batches that it meets, and `run` says what it has applied."""

import json
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tuning import TRAIN, python, run

from sweeper import load_winner
from sweeper.config import DeviceKind, ModelFacts
from sweeper.options.attention import Attention, Backend
from sweeper.options.budget import Budget
from sweeper.options.checkpointing import Checkpointing, CheckpointMode
from sweeper.plan.run_overrides import changed
from sweeper.records import files
from sweeper.shadow.room import Room, kept_tokens

TUNED = load_winner(Path(__file__).parents[1] / "released/tuned")
MODEL = ModelFacts("", layers=32, hidden=4096, vocabulary=128_256, mlp_width=14_336)


def trained(home, winner, *arguments, overrides=()):
    """The output of a run under the winner, which must train as the script does."""
    files.write(home / "winner.yaml", winner)
    assert python(home, TRAIN, "plain", *arguments)[0] == 0
    plain = torch.load(home / "update.pt")
    status, output = run(home, TRAIN, "plain", *arguments, out=".", overrides=overrides)
    assert status == 0, output
    assert (torch.load(home / "update.pt") - plain).norm() < 1e-3 * plain.norm()
    return output


def test_a_winner_of_an_h100_takes_the_forms_that_run_here_and_names_the_changes(tmp_path):
    winner = changed(TUNED, ["fusion=triton", "attention=flash"])
    winner = replace(winner, device="NVIDIA H100", device_kind=DeviceKind.cuda, versions={"torch": "2.0"})
    output = trained(tmp_path, replace(winner, peak_memory_gb=71))
    assert "found on another machine: NVIDIA H100, not a CPU; torch 2.0, not" in output
    assert "the winner takes attention=sdpa fusion.triton=false." in output
    assert "Trainer took 3 steps with " in output.splitlines()[-1]
    assert "attention=sdpa batching=packed" in output.splitlines()[-1]


def test_larger_batches_are_named_and_checkpointed_as_the_memory_needs(tmp_path):
    winner = replace(TUNED, script=replace(TUNED.script, batch_size=1, largest_batch_tokens=8))
    larger = json.dumps({"per_device_train_batch_size": 8})
    output = trained(tmp_path, winner, larger, overrides=["checkpointing=none", "select.memory_gb=0.01"])
    assert "batches of 1 examples, not 8" in output
    assert "found for batches of at most 8 tokens, and one here has" in output
    assert "in 0.01 GB, the winner takes checkpointing=full." in output
    assert "checkpointing=full" in output.splitlines()[-1]


def test_an_override_replaces_one_option_and_leaves_the_rest(tmp_path):
    output = trained(tmp_path, TUNED, overrides=["checkpointing=none", "fusion.loss=false", "budget=auto"])
    words = {word.rstrip(".") for word in output.splitlines()[-1].split()}
    assert {"checkpointing=none", "fusion=all", "fusion.loss=false", "batching=packed", "budget=512"} <= words
    assert "training with checkpointing=none budget=auto" in output
    assert "the winner takes" not in output
    setup = changed(TUNED, ["fusion.loss=false", "batching=padded"]).setup
    assert (setup.fusion, setup.attention) == (replace(TUNED.setup.fusion, loss=False), Attention())
    assert changed(TUNED, ["attention=eager", "batching=padded"]).setup.attention.backend is Backend.eager


@pytest.mark.parametrize("rebatches", [True, False])
@given(st.floats(1, 80), st.integers(1, 50_000), st.integers(1, 8_000), st.sampled_from(list(CheckpointMode)))
def test_a_fitted_setup_is_predicted_to_fit_or_is_the_leanest(rebatches, spare_gb, step, longest, mode):
    room = Room(spare_gb * 1e9, MODEL, rebatches)
    setup = replace(TUNED.setup, budget=Budget(16_384), checkpointing=Checkpointing(mode))
    fitted = room.fitted(setup, step, longest)
    tokens = max(longest, min(step, fitted.budget_tokens)) if rebatches else longest
    assert kept_tokens(fitted, tokens) <= min(max(0, room.keepable_tokens(fitted, tokens)), kept_tokens(setup, tokens))
    assert room.fitted(fitted, step, longest) == fitted


@given(st.floats(3, 20))
def test_ever_longer_examples_change_the_setup_only_a_few_times(spare_gb):
    room = Room(spare_gb * 1e9, MODEL, rebatches=True)
    setups = [replace(TUNED.setup, budget=Budget(1024), checkpointing=Checkpointing(CheckpointMode.none))]
    for longest in range(1024, 4096, 64):
        setups.append(room.fitted_for_long(setups[-1], 16_384, longest))
        assert kept_tokens(setups[-1], longest) <= max(0, room.keepable_tokens(setups[-1], longest))
    assert sum(before != after for before, after in pairwise(setups)) <= 4

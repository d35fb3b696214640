"""In a script's own loop, padded positions are computed only if the script reads them."""

from functools import partial

import extension
import own_loops
import pytest
from tuning import run

pytestmark = pytest.mark.usefixtures("nothing_remembered")

PADDED_LOOP = own_loops.OWN_LOOP.with_name("padded_loop.py")
assert_trains_the_same = partial(own_loops.assert_trains_the_same, script=PADDED_LOOP)
PACKED = "batching=packed", "fusion=all", "checkpointing=full"
BEGUN = "has begun to read outputs at padded positions"
LOSSES = ["own_loss", "by_hand", "per_token", "unreduced", "distilling", "accuracy", "custom_function", "in_place"]
LOSSES += ["without_adapter", "pooling", "scripted", "in_place_and_custom", "through_a_view"]


@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_that_begins_to_read_the_padding_after_it_was_removed_trains_the_same(tmp_path, loss):
    output = assert_trains_the_same(tmp_path, f"{loss}:6", *PACKED)
    assert BEGUN in output
    assert "batching=packed" not in output.splitlines()[-1]


def test_so_it_does_if_it_writes_to_the_outputs_from_its_first_step(tmp_path):
    assert_trains_the_same(tmp_path, "in_place_and_custom:0", *PACKED)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["in_cpp", "own_loss_and_cpp"])
def test_so_it_does_if_an_extension_reads_the_memory(tmp_path, loss):
    extension.load()
    assert BEGUN in assert_trains_the_same(tmp_path, f"{loss}:6", *PACKED)


def test_a_read_that_only_its_gradient_shows_is_named(tmp_path):
    status, output = run(tmp_path, PADDED_LOOP, "raw_kernel:6", out=None, overrides=PACKED)
    assert status == 0, output
    assert "code that bypasses torch's operators" in output


@pytest.mark.slow
def test_so_it_does_under_ddp(tmp_path):
    assert BEGUN in assert_trains_the_same(tmp_path, "own_loss:6", *PACKED, launcher="torchrun")


@pytest.mark.parametrize(
    "kind", ["after_the_update:6", "without_padding:6", "own_head:6", "after_the_update:6:closure"]
)
def test_logits_that_are_first_read_after_an_update_come_from_the_weights_before_it(tmp_path, kind):
    assert_trains_the_same(tmp_path, kind, *PACKED, within=1e-5)


@pytest.mark.parametrize(
    "loss", ["own_loss", "per_token", "distilling", "accuracy", "masked_words", "classifying", "continuing"]
)
def test_a_loss_that_never_reads_it_stays_packed(tmp_path, loss):
    assert "batching=packed" in assert_trains_the_same(tmp_path, f"{loss}:99", *PACKED).splitlines()[-1]


@pytest.mark.parametrize("kind", ["classifying:6", "continuing:6", "continuing:0"])
def test_a_model_gets_what_it_reads_by_itself_and_a_script_the_cache(tmp_path, kind):
    assert_trains_the_same(tmp_path, kind, *PACKED)


def test_prefix_tuning_keeps_its_cache_and_its_setup(tmp_path):
    assert "fusion=all" in assert_trains_the_same(tmp_path, "prefixed:99", *PACKED).splitlines()[-1]


def test_one_that_always_does_never_loses_it(tmp_path):
    output = assert_trains_the_same(tmp_path, "by_hand:0", *PACKED)
    assert "may read the outputs at padded" in output
    assert BEGUN not in output

"""Every option can be undone, and changes its own model alone. tests/gpu has those that need a GPU."""

import pytest
import torch
from undoing import Subject, assert_changes_only_its_model, assert_same, assert_undone

from sweeper.errors import Unsupported
from sweeper.options.setup import ORDER, SETUP_GROUPS, Setup

EVERYTHING = "model=qwen3.5 precision=bf16 batching=packed fusion=all checkpointing=partial budget=100"
MODEL_OPTIONS = [
    *(f"precision={name}" for name in ("bf16", "bf16-pure", "fp16")),
    *(f"checkpointing={name} budget=100" for name in ("none", "above", "partial", "selective")),
    *(f"fusion={name}" for name in ("all", "lora-uncast")),
    *(f"batching={name}" for name in ("packed", "fixed")),
    *(f"kernels.patch=patches.{name}" for name in ("honest_norm", "honest_loss")),
    "attention=eager",
    "tiling.tokens=20",
    "batching=packed prefix=shared",
    "compile=layers fusion=loss",
    EVERYTHING,
]


@pytest.fixture
def subject(lab):
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend="eager"):
        yield lambda overrides: Subject(lab, "model=llama", "data.max_length=100", *overrides.split())


def test_every_group_has_its_place_in_the_order():
    assert set(ORDER) >= Setup().options.keys() - {"knobs"} >= set(SETUP_GROUPS)


@pytest.mark.parametrize("overrides", [*MODEL_OPTIONS, "deterministic=true", "trainer=stock precision=bf16"])
def test_apply_and_undo_gives_bit_identical_outputs_and_gradients(subject, overrides, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", "")  # so that it is put back
    assert_undone(subject(overrides))


@pytest.mark.parametrize("strategy", ["ddp", "zero"])
def test_ddp_is_undone_too(subject, strategy, tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        assert_undone(subject(f"parallel={strategy} parallel.processes=1"))
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("overrides", [EVERYTHING, "compile=layers batching=packed"])
@pytest.mark.slow
def test_other_models_and_the_process_stay_as_they_were(subject, overrides):
    assert_changes_only_its_model(subject(overrides))


def test_a_setup_that_fails_halfway_leaves_the_model_as_it_was(subject):
    failing = subject("precision=bf16 batching=packed kernels.patch=patches.nothing")
    before = failing.plain(failing.model)
    with pytest.raises(Unsupported, match="changed nothing"):
        failing.apply()
    assert_same(failing.plain(failing.model), before)


def test_a_patch_that_overwrote_weights_says_that_it_cannot_be_undone(subject):
    patched = subject("kernels.patch=planted.norm_with_the_wrong_offset")
    patched.apply()
    with pytest.raises(Unsupported, match=r"changed the model's weights .* cannot be undone"):
        patched.model.applied.undo()

"""The tuned setup in a user's trainer, against the same trainer in fp32 without it."""

import math
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
import trl_jobs
import vision
from jobs import Job, adapted, bare, in_4_bits, live_shadows, token_rows, tokenizer, winner
from transformers import (
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    DataCollatorWithPadding,
    Trainer,
    TrainerCallback,
)

from sweeper.cell import memory
from sweeper.options.patch import process_restored
from sweeper.shadow.room import Room

pytest.importorskip("liger_kernel")

LIGER = ["rms_norm", "swiglu", "rope", "cross_entropy"]
TUNED = {"precision": {"dtype": "bf16"}, "attention": {"backend": "cudnn"}, "kernels": {"liger": LIGER}}
TUNED["budget"] = {"tokens": 4096}
SHAPE = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 256, "initializer_range": 0.02}
JOB = Job(lambda: adapted(bare("qwen3", **SHAPE)), rows=partial(token_rows, 18, 2500), arguments={"use_cpu": False})
BF16 = 0.05


class Halving(Trainer):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs) / 2


def test_plain_lora_leaves_nothing_out_and_generates_afterwards(tmp_path):
    ours, _ = JOB.compare(tmp_path, winner(**TUNED), BF16, strict=True)
    assert any("Liger replaced" in proof for proof in ours.applied.proofs)
    prompt = torch.tensor([[11, 12, 13]], device="cuda")
    assert ours.model.eval().generate(input_ids=prompt, max_new_tokens=3, min_new_tokens=3).shape == (1, 6)


def test_a_step_of_merged_batches_does_not_wait_for_the_gpu(tmp_path):
    class Forbidding(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            torch.cuda.set_sync_debug_mode("error" if state.global_step == 3 else "default")

    def keep_its_step(trainer):
        trainer.model_accepts_loss_kwargs = False
        trainer.add_callback(Forbidding())

    arguments = {"use_cpu": False, "max_steps": 5, "gradient_accumulation_steps": 3, "logging_steps": 5}
    job = replace(JOB, rows=partial(token_rows, 45), arguments=arguments, then=keep_its_step)
    try:
        ours = job.run(tmp_path, winner(**TUNED | {"kernels": {}}))  # Liger's cross entropy reads its targets
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not [text for text in ours.warned if not text.startswith("The winner was found")]
    assert not ours.applied.left_out


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_an_8_bit_optimizer_takes_the_same_steps_in_joined_launches(dtype):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    from eight_bit_steps import assert_joined_alike

    assert_joined_alike(bitsandbytes.optim.AdamW8bit, "cuda", 4, dtype)


def test_a_trainers_8_bit_optimizer_is_joined(tmp_path):
    functional = pytest.importorskip("bitsandbytes").functional
    arguments = {"use_cpu": False, "optim": "adamw_8bit", "max_steps": 3}
    job = replace(JOB, model=lambda: adapted(bare("qwen3", **SHAPE), r=16), arguments=arguments)
    own = functional.optimizer_update_8bit_blockwise
    with patch.object(functional, "optimizer_update_8bit_blockwise", wraps=own) as launch:
        job.run(tmp_path, winner(**TUNED))
    assert launch.call_count == 3 + 3  # one for each step, and those of the first comparison


def test_a_loss_of_the_users_keeps_the_model_options(tmp_path):
    ours, _ = replace(JOB, trainer=Halving).compare(tmp_path, winner(**TUNED), BF16)
    assert ours.applied.left_out.keys() == {"budget"}, ours.applied.left_out


REPLAYED = {"precision": {"dtype": "bf16"}, "attention": {"backend": "flash"}, "fusion": {"triton": True}}
REPLAYED |= {"budget": {"tokens": 4096}, "graphs": {"kind": "cuda"}}


@pytest.mark.ampere
def test_a_vision_language_model_is_packed_merged_and_replayed(tmp_path):
    job = vision.job(head_size=64, use_cpu=False, gradient_checkpointing=True, learning_rate=0.01)
    ours, _ = job.compare(tmp_path, replace(winner(**REPLAYED), left_out={"budget": "as after `tune`"}), 2 * BF16)
    assert ours.applied.left_out == {}
    assert any("take all images in one call" in proof for proof in ours.applied.proofs)


@pytest.mark.ampere
def test_dpo_on_kept_matrices_is_merged_and_replayed_from_few_graphs(tmp_path):
    arguments = {"use_cpu": False, "gradient_checkpointing": True, "max_steps": 6, "learning_rate": 0.01}
    job = trl_jobs.job("DPO", trl_jobs.PAIRS, model=lambda: adapted(in_4_bits(bare(**SHAPE))), arguments=arguments)
    setup = winner(**REPLAYED | {"fusion": {"triton": True, "dequantised": 1}, "prefix": {"mode": "shared"}})
    with live_shadows() as built:
        ours, _ = job.compare(tmp_path, replace(setup, left_out={"budget": "as after `tune`"}), 4 * BF16)
    assert ours.applied.left_out.keys() == {"fusion"}, ours.applied.left_out
    assert built[-1].applied.changes["graphs"].captures() < 16


@pytest.mark.ampere
@pytest.mark.parametrize("trainer", [Trainer, Halving])
@pytest.mark.parametrize(
    "arguments",
    [
        {"bf16": True, "use_liger_kernel": True},
        {"bf16_full_eval": True},
        {"bf16": True, "gradient_checkpointing": True},
    ],
    ids=str,
)
def test_the_scripts_own_speed_ups_stay_and_the_winner_runs_on_top(trainer, arguments, tmp_path):
    job = replace(JOB, trainer=trainer, arguments=JOB.arguments | arguments)
    setup = winner(**TUNED | {"kernels": {"liger": []}, "fusion": {"triton": True}})
    without_our_step = {"budget", "fusion", "checkpointing"} if trainer is Halving else set()
    with process_restored(JOB.model()):  # the trainer's Liger patches the model's classes
        ours, _ = job.compare(tmp_path, setup, BF16)
    assert ours.applied.left_out.keys() <= without_our_step, ours.applied.left_out
    assert any("LoRA layers" in proof for proof in ours.applied.proofs)
    assert any("matmuls ran in bf16" in proof for proof in ours.applied.proofs)
    assert {weight.dtype for weight in ours.model.parameters()} == {torch.float32}


@pytest.mark.parametrize("in_script", [False, True])
def test_fp16(in_script, tmp_path):
    setup = winner(precision={"dtype": "fp16"}, attention={"backend": "flash"})
    ours, _ = replace(JOB, arguments=JOB.arguments | {"fp16": in_script}).compare(tmp_path, setup, BF16)
    assert ours.applied.left_out == {}


def test_tf32_acts_only_inside_a_step(tmp_path):
    class Watching(TrainerCallback):
        def on_step_end(self, *_, **__):
            seen.append(torch.backends.cuda.matmul.fp32_precision)

    seen = []
    job = replace(JOB, keywords=lambda _: {"callbacks": [Watching()]})
    ours, stock = job.compare(tmp_path, winner(precision={"tf32": True}, budget={"tokens": 4096}), 0.01, strict=True)
    assert "tf32" not in seen
    assert (ours.update - stock.update).norm() > 1e-4 * stock.update.norm()


@pytest.mark.parametrize("is_foreseen", [False, True])
def test_a_step_that_does_not_fit_is_fitted_or_run_again(tmp_path, monkeypatch, is_foreseen):
    if not is_foreseen:
        monkeypatch.setattr(Room, "fitted", lambda room, setup, *_: setup)
    deep = replace(
        JOB, model=lambda: adapted(bare("qwen3", **SHAPE | {"num_hidden_layers": 16, "intermediate_size": 2048}))
    )
    setup = winner(**TUNED | {"checkpointing": {"mode": "none"}, "budget": {"tokens": 16384}})
    expected = deep.run(tmp_path, setup).update
    torch.cuda.empty_cache()
    memory.cap(torch.cuda.memory_reserved() / 1e9 + 1.2)
    try:
        ours = deep.run(tmp_path, setup)
    finally:
        memory.cap(math.inf)
    said = "To fit a micro-batch" if is_foreseen else "run again, under a leaner setup"
    assert any(said in text for text in ours.warned), ours.warned
    assert (ours.update - expected).norm() < BF16 * expected.norm()


def test_lora_on_experts_trains_under_liger(tmp_path):
    def model():
        experts = bare("qwen3_moe", **SHAPE, num_experts=4, num_experts_per_tok=4, moe_intermediate_size=64)
        return adapted(experts, target_modules=["q_proj"], target_parameters=["experts.gate_up_proj"])

    ours, _ = replace(JOB, model=model).compare(tmp_path, winner(**TUNED), BF16)
    assert ours.applied.left_out.keys() <= {"kernels"}, ours.applied.left_out


@pytest.mark.parametrize("offloading", [False, True])
def test_sft(offloading, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    job = replace(JOB, trainer=trl.SFTTrainer, config=trl.SFTConfig, collator=None)
    job.rows, job.keywords = lambda: datasets.Dataset.from_list(JOB.rows()), lambda _: {"processing_class": tokenizer()}
    job.arguments = JOB.arguments | {"activation_offloading": offloading, "max_length": None}
    ours, _ = job.compare(tmp_path, winner(**TUNED), BF16)
    assert ours.applied.left_out.keys() == ({"budget", "fusion", "kernels"} if offloading else set())


@pytest.mark.ampere
def test_an_encoder_with_attention_dropout_keeps_flash(tmp_path):
    model = partial(bare, "bert", AutoModelForMaskedLM, **SHAPE, attention_probs_dropout_prob=0.1)
    job = replace(JOB, model=model, rows=partial(token_rows, 18, 100))
    ours = job.run(tmp_path, winner(precision={"dtype": "bf16"}, attention={"backend": "flash"}))
    assert not {"attention", "batching"} & ours.applied.left_out.keys(), ours.applied.left_out


@pytest.mark.ampere
def test_a_classifier_with_a_pooler_is_replayed(tmp_path):
    dropout = {"attention_probs_dropout_prob": 0, "hidden_dropout_prob": 0}
    model = partial(bare, "bert", AutoModelForSequenceClassification, **SHAPE, **dropout)
    rows = [{"input_ids": row["input_ids"], "labels": index % 2} for index, row in enumerate(token_rows(18, 100))]
    job = replace(JOB, model=model, rows=lambda: rows, collator=DataCollatorWithPadding(tokenizer()))
    options = {"precision": {"dtype": "bf16"}, "attention": {"backend": "flash"}, "graphs": {"kind": "cuda"}}
    with live_shadows() as built:
        ours, _ = job.compare(tmp_path, winner(**options), BF16)
    assert "graphs" not in ours.applied.left_out, ours.applied.left_out
    assert built[-1].applied.changes["graphs"].captures() > 1

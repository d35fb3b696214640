"""The tuned setup in a user's trainer, against the same trainer in fp32 without it."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from jobs import Job, adapted, bare, token_rows, tokenizer, winner
from transformers import Trainer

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


def test_a_loss_of_the_users_keeps_the_model_options(tmp_path):
    ours, _ = replace(JOB, trainer=Halving).compare(tmp_path, winner(**TUNED), BF16)
    assert ours.applied.left_out.keys() == {"budget", "fusion", "kernels"}, ours.applied.left_out
    assert "Liger's cross entropy only" in ours.applied.left_out["kernels"]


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

"""The start-up check leaves no trace, and what it cannot compare has a rule of its own."""

import random
import subprocess
import sys
from copy import deepcopy
from dataclasses import replace
from itertools import count
from unittest.mock import patch

import numpy as np
import pytest
import torch
from command import environment
from jobs import Job, adapted, bare, logged, padded, token_rows, weights, winner
from peft import LoraConfig, get_peft_model
from transformers import Trainer

from sweeper.config import Check
from sweeper.kernels.lora import Fused
from sweeper.models.structure import checkpoints_itself
from sweeper.shadow import observing
from sweeper.shadow.check import Findings

ADAM = {"optim": "adamw_torch", "learning_rate": 0.01, "max_grad_norm": 1}


class ReadOnce(torch.utils.data.IterableDataset):
    def __init__(self):
        self.rows = iter(token_rows())

    def __iter__(self):
        return self.rows


class Restless(Trainer):
    """Its loss draws from every generator, keeps a count and a buffer, and logs."""

    calls = 0

    def compute_loss(self, model, *args, **kwargs):
        self.calls += 1
        self.log({"calls": self.calls})
        rope = next(buffer for name, buffer in model.named_buffers() if name.endswith("inv_freq")).mul_(0.99)
        scale = random.random() + np.random.rand() + torch.rand(()) + self.calls + rope[0]
        return super().compute_loss(model, *args, **kwargs) * scale


def with_dropout():
    return adapted(bare(attention_dropout=0.1), lora_dropout=0.2)


def assert_the_check_leaves_no_trace(job, folder, setup=None, **settings):
    checked = job.run(folder, setup or winner(), **settings)
    findings = Findings(removed_padding=True, shows_padding=True)
    with patch("sweeper.shadow.shadow.check", return_value=findings) as skipped:
        unchecked = job.run(folder, setup or winner(), **settings)
    assert skipped.called
    assert checked.update.any()
    assert torch.equal(checked.update, unchecked.update)
    assert all(logged(checked, key) == logged(unchecked, key) for key in ("loss", "calls"))
    return checked


@pytest.mark.parametrize(
    "job",
    [Job(with_dropout), Job(bare), Job(with_dropout, Restless), Job(rows=ReadOnce)],
    ids=["dropout", "every weight", "a restless loss", "data that can be read once"],
)
def test_training_is_bit_identical_without_the_check(job, tmp_path):
    assert_the_check_leaves_no_trace(job, tmp_path, **ADAM)


def test_also_in_bf16(tmp_path):
    checked = assert_the_check_leaves_no_trace(Job(with_dropout), tmp_path, winner(precision={"dtype": "bf16"}), **ADAM)
    assert checked.applied.left_out == {}


def test_also_on_resume(tmp_path):
    job = Job(with_dropout, arguments=ADAM | {"max_steps": 4})
    whole = job.run(tmp_path, winner(), save_strategy="steps", save_steps=2)
    resumed = assert_the_check_leaves_no_trace(job, tmp_path, resume=str(tmp_path / "checkpoint-2"))
    assert torch.equal(weights(resumed.model), weights(whole.model))


def on_each_rank(folder):
    ddp = {"ddp_backend": "gloo", "max_steps": 2}
    assert assert_the_check_leaves_no_trace(Job(with_dropout), folder, **ddp | ADAM).accelerator.num_processes == 2
    assert_the_check_leaves_no_trace(Job(trainer=Restless), folder, **ddp)
    for average in (True, False):
        Job(arguments=ddp | {"average_tokens_across_devices": average}).compare(folder, strict=True)

    def odd_on_one_rank(rows):
        return padded(rows) | ({"use_cache": False} if torch.distributed.get_rank() else {})

    ours, _ = Job(collator=odd_on_one_rank, arguments=ddp).compare(folder)
    assert ours.applied.left_out == {"fusion": "its batches hold `use_cache` (the fused loss only)"}


@pytest.mark.slow
def test_also_under_torchrun_where_the_ranks_agree(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", __file__]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr


def with_wrong_gradients(factor, which=slice(None)):
    """A fault in the fused LoRA's backward pass, in these of its gradients."""

    def backward(*args, own=Fused.backward):
        gradients = list(own(*args))
        gradients[which] = [None if each is None else factor * each for each in gradients[which]]
        return tuple(gradients)

    return patch.object(Fused, "backward", backward)


@pytest.mark.parametrize("trainer", [Trainer, Restless])
def test_the_zeros_of_a_new_adapter_hide_no_gradient_from_the_check(trainer, tmp_path):
    def wrong_unless_zero(ctx, gradient, own=Fused.backward):
        """While B is zero, so is the gradient of A, and doubling it changes nothing."""
        return tuple(each * 2 if getattr(each, "shape", None) == (8, 32) else each for each in own(ctx, gradient))

    job = Job(lambda: get_peft_model(bare(), LoraConfig(target_modules=["q_proj"])), trainer)
    with patch.object(Fused, "backward", wrong_unless_zero):
        ours, _ = job.compare(tmp_path)
    assert "lora_A" in ours.applied.left_out["fusion"]


def test_the_tolerance_is_that_of_the_winners_sweep(tmp_path):
    with with_wrong_gradients(1.002):
        usual = Job().run(tmp_path, winner())
        lenient = Job().run(tmp_path, replace(winner(), check=Check(logic_tolerance=0.05)))
    assert (list(usual.applied.left_out), list(lenient.applied.left_out)) == (["fusion"], [])


def out_of_memory_in_the_check(times):
    own_run, calls = observing.Bench._observe, count()

    def observe(*args, **kwargs):
        if next(calls) < times:
            raise torch.OutOfMemoryError
        return own_run(*args, **kwargs)

    return patch.object(observing.Bench, "_observe", observe)


def test_after_running_out_of_memory_it_checks_in_less(tmp_path):
    with out_of_memory_in_the_check(times=1), with_wrong_gradients(1.1):
        ours, _ = Job().compare(tmp_path)
    assert list(ours.applied.left_out) == ["fusion"]


def test_what_cannot_be_checked_in_any_memory_does_not_run(tmp_path):
    with out_of_memory_in_the_check(times=1000), with_wrong_gradients(1.1):
        ours, _ = Job(arguments={"gradient_checkpointing": True}).compare(tmp_path, tolerance=1e-7)
    assert ours.applied.left_out.keys() >= {"batching", "budget", "fusion", "checkpointing"}
    assert "the start-up check ran out of memory" in ours.applied.left_out["fusion"]
    assert checkpoints_itself(ours.model.get_base_model())


@pytest.mark.parametrize("trainer", [Trainer, Restless])
def test_it_fires_no_hook_on_a_gradient_and_runs_no_training_code(trainer, tmp_path):
    def count_gradients(trainer):
        trainer.seen = []
        for weight in trainer.model.parameters():
            if weight.requires_grad:
                weight.register_hook(lambda _: trainer.seen.append(1))

    ours, stock = Job(trainer=trainer, then=count_gradients).compare(tmp_path)
    assert (len(ours.seen), getattr(ours, "calls", 0)) == (len(stock.seen), getattr(stock, "calls", 0))
    assert ours.applied.left_out.keys() == {"budget"}


def test_dropout_keeps_its_rate_and_scale_and_its_mask_in_recomputation(tmp_path):
    job = Job(lambda: adapted(lora_dropout=0.5), arguments={"max_steps": 1, "train_sampling_strategy": "sequential"})

    def updates(setup):
        return torch.stack([job.run(tmp_path, setup, seed=seed).update for seed in range(4)])

    stock, ours = updates(None), updates(winner(checkpointing={"mode": "full"}))
    assert 0.85 < ours.std(0).norm() / stock.std(0).norm() < 1.15
    assert 0.85 < ours.mean(0).norm() / stock.mean(0).norm() < 1.15
    kept = job.run(tmp_path, winner(checkpointing={"mode": "none"}), seed=0).update
    torch.testing.assert_close(kept, ours[0])


def test_a_model_built_by_model_init_gets_the_winner(tmp_path):
    job = Job(model=lambda: None, keywords=lambda _: {"model_init": lambda: adapted()})
    stock, ours = job.build(tmp_path), job.build(tmp_path, winner(), strict=True)
    stock.train(), ours.train()
    torch.testing.assert_close(weights(ours.model), weights(stock.model))
    assert ours.applied.proofs


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_afterwards_the_model_generates_copies_and_can_be_undone(dtype, tmp_path):
    trainer = Job().run(tmp_path, winner(precision={"dtype": dtype}), strict=True)
    model, batch = trainer.model.eval(), padded(token_rows(1))

    def generated(model):
        return model.generate(input_ids=batch["input_ids"], max_new_tokens=4, min_new_tokens=4).tolist()

    before, copied = generated(model), deepcopy(model)
    trainer.applied.undo()
    assert generated(model) == before
    for weight in model.parameters():
        weight.data.zero_()
    assert generated(copied) == before


def test_a_winner_of_another_model_or_adapter_says_so(tmp_path):
    other = replace(Job(), model=lambda: adapted(bare(intermediate_size=64), r=8, target_modules=["q_proj"]))
    (warning,) = other.run(tmp_path, winner(), max_steps=1).warned
    assert "intermediate_size=48, not 64; adapter.rank=4, not 8; adapter.targets=all linear layers" in warning


def test_a_winner_of_another_layout_says_so(tmp_path):
    ours = Job().run(tmp_path, winner(parallel={"strategy": "fsdp", "processes": 8}), max_steps=1)
    assert ours.applied.left_out == {"parallel": "the winner has fsdp on 8 processes, and this job one"}


if __name__ == "__main__":
    on_each_rank("out")

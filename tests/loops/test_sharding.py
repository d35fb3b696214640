"""The mixin under FSDP2. Each of two ranks runs this file."""

import sys
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
from jobs import Job, adapted, bare, batch_shapes, fsdp_on_cpu, live_shadows, padded, token_rows, winner
from torch.distributed.tensor import DTensor
from transformers import Trainer
from trl_jobs import sft
from tuning import python

from sweeper.kernels.lora import Fused
from sweeper.loops.trainer.steps import HEAD_IS_SHARDED

FSDP = {"fsdp": True, "max_steps": 2}


def small(**settings):
    """Each weight that the check reads is a message between the ranks, so there are few."""
    return adapted(bare(num_hidden_layers=1), target_modules=["q_proj", "v_proj"], **settings)


def sharded(job=None, model=small, **fsdp_config):
    job = job or Job()
    return replace(job, model=model, arguments=job.arguments | FSDP | {"fsdp_config": {"version": 2} | fsdp_config})


def trains_the_same_with_all_model_options():
    evaluating = Job(keywords=lambda _: {"eval_dataset": token_rows(6)}, arguments={"eval_on_start": True})
    tied = partial(bare, num_hidden_layers=1, tie_word_embeddings=True)
    for job in (
        sharded(evaluating, tied, reshard_after_forward=False),
        sharded(sft(arguments={"gradient_checkpointing": True})),
    ):
        with live_shadows() as built:
            ours, _ = job.compare("out", winner(checkpointing={"mode": "full"}))
        assert len(built) == 1
        assert all(isinstance(weight, DTensor) for weight in ours.model.parameters())
        assert ours.applied.left_out == {"fusion": f"{HEAD_IS_SHARDED} (the fused loss only)"}


def ranks_with_unequal_numbers_of_micro_batches_keep_the_mean():
    def longer_on_one_rank(rows):
        times = 1 + 2 * torch.distributed.get_rank()
        return padded([{key: values * times for key, values in row.items()} for row in rows])

    with batch_shapes() as shapes:
        sharded(Job(collator=longer_on_one_rank)).compare("out", winner(budget={"tokens": 250}))
    assert {rows for rows, _ in shapes[-3:]} == {1}  # packed
    assert ((1, 2) in shapes[-6:]) == (torch.distributed.get_rank() == 0)  # fillers


def the_check_finds_what_would_differ():
    def backward(*args, own=Fused.backward):
        return tuple(None if each is None else 1.01 * each for each in own(*args))

    with patch.object(Fused, "backward", backward):
        ours, _ = sharded().compare("out")
    assert "is off by" in ours.applied.left_out["fusion"]


def the_check_leaves_no_trace():
    class Keeping(Trainer):  # its own step, and so its dropout masks
        def compute_loss(self, *args, **keywords):
            return super().compute_loss(*args, **keywords)

    job = sharded(Job(trainer=Keeping), partial(small, lora_dropout=0.1))
    nothing = winner(batching={"layout": "padded"}, fusion={"lora": "peft"}, checkpointing={"mode": "none"})
    assert torch.equal(job.run("out", nothing).update, job.run("out").update)


def what_fsdp_rules_out_is_named():
    ours, _ = sharded(activation_checkpointing=True).compare("out", winner(graphs={"kind": "cuda"}))
    assert ours.applied.left_out["checkpointing"] == "FSDP's own activation checkpointing is on"
    assert "whole and in place" in ours.applied.left_out["graphs"]


def a_16_bit_winner_leaves_the_shards_as_they_are():
    ours, _ = sharded().compare("out", winner(precision={"dtype": "bf16"}), tolerance=0.1)
    assert {weight.dtype for weight in ours.model.parameters()} == {torch.float32}
    assert ours.applied.left_out.keys() == {"fusion"}, ours.applied.left_out


def ranks_whose_batches_differ_in_kind_do_not_hang():
    def with_a_hole(rows):
        batch = padded(rows)
        batch["attention_mask"][0, 2] = 1 - torch.distributed.get_rank()
        return batch

    sharded(Job(collator=with_a_hole)).compare("out")


CASES = [
    trains_the_same_with_all_model_options,
    ranks_with_unequal_numbers_of_micro_batches_keep_the_mean,
    the_check_finds_what_would_differ,
    the_check_leaves_no_trace,
    what_fsdp_rules_out_is_named,
    a_16_bit_winner_leaves_the_shards_as_they_are,
    ranks_whose_batches_differ_in_kind_do_not_hang,
]


@pytest.mark.parametrize("name", [case.__name__ for case in CASES])
def test_on_two_ranks(name, tmp_path):
    status, output = python(tmp_path, __file__, name, launcher="torchrun")
    assert status == 0, output[-4000:]


if __name__ == "__main__":
    with fsdp_on_cpu():
        globals()[sys.argv[1]]()

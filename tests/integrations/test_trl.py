"""TRL's trainers under a winner."""

from copy import deepcopy
from functools import partial

import pytest
import trl
from datasets import Dataset
from jobs import Job, adapted, bare, batch_shapes, logged, token_rows, tokenizer, winner
from transformers import AutoModelForSequenceClassification

PAIRS = [
    {"prompt": f"Count to {n}: ", "chosen": " ".join(map(str, range(n))), "rejected": "No" + "!" * (n * 5 % 7)}
    for n in range(2, 20)
]
LABELLED = [
    {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
    for pair in PAIRS
    for side in ("chosen", "rejected")
]


def job(name, rows, keywords=lambda model: {}, **fields):
    trainer, config = getattr(trl, f"{name}Trainer"), getattr(trl, f"{name}Config")
    more = {"rows": partial(Dataset.from_list, rows), "collator": None}
    return Job(trainer=trainer, config=config, **more | fields, keywords=lambda m: keywords(m) | TOKENIZER)


def with_reference(model):
    return {"ref_model": deepcopy(model)}


def reward_model():
    return adapted(bare(auto=AutoModelForSequenceClassification, num_labels=1), task_type="SEQ_CLS")


TOKENIZER = {"processing_class": tokenizer()}
sft = partial(job, "SFT", token_rows())


@pytest.mark.parametrize(
    "arguments",
    [{}, {"padding_free": True, "max_length": None}, {"packing": True, "max_length": 80}, {"loss_type": "nll"}],
    ids=str,
)
def test_plain_lora_in_sft_leaves_nothing_out_and_logs_the_same(arguments, tmp_path):
    ours, stock = sft(arguments=arguments | {"gradient_checkpointing": True}).compare(tmp_path, strict=True)
    assert ours.applied.left_out == {}
    assert logged(ours, "num_tokens") == logged(stock, "num_tokens") != []
    for metric in ("entropy", "mean_token_accuracy"):  # TRL weighs its micro-batches equally, and we the tokens
        assert logged(ours, metric) == pytest.approx(logged(stock, metric), abs=0.01)


OWN_STEPS = {
    "dft": sft(arguments={"loss_type": "dft"}),
    "DPO": job("DPO", PAIRS),
    "DPO with a reference model": job("DPO", PAIRS, with_reference, model=bare),
    "DPO with precomputed references": job("DPO", PAIRS, arguments={"precompute_ref_log_probs": True}),
    "KTO": job("KTO", LABELLED),
    "reward": job("Reward", PAIRS, model=reward_model),
}


@pytest.mark.parametrize("name", OWN_STEPS)
def test_another_objective_trains_the_same_with_the_model_options(name, tmp_path):
    ours, stock = OWN_STEPS[name].compare(tmp_path)
    assert ours.applied.left_out.keys() == {"budget", "fusion"}, ours.applied.left_out
    assert "fused loss only" in ours.applied.left_out["fusion"]
    for entry, expected in zip(ours.state.log_history[:3], stock.state.log_history[:3], strict=True):
        assert entry == pytest.approx(expected, rel=1e-3, abs=1e-4)


def test_the_reference_model_gets_no_padding_either(tmp_path):
    trainer = OWN_STEPS["DPO with a reference model"].build(tmp_path, winner())
    trainer.train()
    shapes = batch_shapes(trainer.ref_model)
    trainer.train()
    assert shapes[-1][0] == 1

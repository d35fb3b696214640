"""Training jobs on TRL's trainers."""

from copy import deepcopy
from functools import partial

import trl
from datasets import Dataset
from jobs import Job, adapted, bare, token_rows, tokenizer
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
OWN_STEPS = {
    "dft": sft(arguments={"loss_type": "dft"}),
    "DPO": job("DPO", PAIRS),
    "DPO with a reference model": job("DPO", PAIRS, with_reference, model=bare),
    "DPO with precomputed references": job("DPO", PAIRS, arguments={"precompute_ref_log_probs": True}),
    "KTO": job("KTO", LABELLED),
    "reward": job("Reward", PAIRS, model=reward_model),
}

"""Training jobs on TRL's trainers."""

from copy import deepcopy
from functools import partial
from itertools import pairwise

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


def long_pairs():
    """DPO whose loss feels the last bit of a sum of log-probabilities, as it does on a large model's long answers."""
    answers = [" ".join(map(str, range(start, 90))) for start in range(13)]
    pairs = [{"prompt": "Count: ", "chosen": first, "rejected": second} for first, second in pairwise(answers)]
    arguments = {"beta": 100, "per_device_train_batch_size": 2, "learning_rate": 1e-7}
    return job("DPO", pairs, model=lambda: adapted(bare(initializer_range=0.6), lora_alpha=0.01), arguments=arguments)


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

"""Trainer with the mixin against the winner of an output folder, and with --stock, stock Trainer at its best.

    .venv/bin/python scripts/benchmark-trainer.py DIR [--stock]

Each is an ordinary `Trainer.train()` over the examples that the sweep timed. The winner is first timed again as its
cell was, since hosts differ. So few examples group badly by length, so stock Trainer also gets them evened.
"""

import gc
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import DataCollatorForSeq2Seq, Trainer, TrainerCallback, TrainingArguments

import sweeper
from sweeper.cell.seeding import seed_trainable
from sweeper.cell.timing import Stopwatch
from sweeper.loops.task.build import build
from sweeper.models.byte_tokenizer import byte_tokenizer
from sweeper.records.folder import Folder
from sweeper.shadow.shadow import Shadow
from sweeper.workloads.model import add_lora, load_model

# Examples per batch; whether layers are checkpointed; whether the batches are evened.
STOCK = [(4, True, False), (1, False, False), (2, False, True), (4, True, True), (8, True, True), (16, True, True)]
EPOCH_STEPS = 8  # of the mixin's

folder = Folder(Path(sys.argv[1]))
winner, prepared = sweeper.load_winner(folder.path), folder.read_manifest().studies[0].prepared
device, steps = torch.device(winner.device_kind), folder.read_steps(prepared.id).timed
examples = [example for step in steps for example in step]
rows = [{"input_ids": e.ids.tolist(), "labels": (e.ids * e.labelled - 100 * ~e.labelled).tolist()} for e in examples]
tokenizer = byte_tokenizer()
tokenizer.pad_token = tokenizer.eos_token


class Clock(TrainerCallback):
    """Tokens per second in the last epoch."""

    def __init__(self, data):
        self.tokens = sum(len(row["input_ids"]) for row in data)

    def on_epoch_begin(self, *_, **__):
        self.start = None

    def on_step_begin(self, *_, **__):
        self.start = self.start or time.perf_counter()  # once the loader's workers are up

    def on_epoch_end(self, *_, **__):
        torch.get_device_module(device).synchronize()
        self.tokens_per_s = self.tokens / (time.perf_counter() - self.start)


def peak_gb():
    """The GPU's peak since the last call."""
    if device.type != "cuda":
        return float("nan")
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak / 1e9


def timed_check(*args, admit=Shadow.admit, **kwargs):
    """All that the mixin does before its first step: the start-up check, and installing what passed it."""
    peak_gb()
    began = time.perf_counter()
    findings = admit(*args, **kwargs)
    torch.get_device_module(device).synchronize()
    print(f"the start-up check: {time.perf_counter() - began:.1f} s and {peak_gb():.1f} GB")
    return findings


def new_model():
    gc.collect()
    torch.cuda.empty_cache()  # or the new weights would be strewn over the last model's blocks, and pin them
    model = load_model(winner.workload, prepared.model.folder, device)
    add_lora(model, winner.workload.adapter)
    for weight in model.parameters():
        weight.data = weight.data.to(
            device, torch.float32 if weight.requires_grad else winner.setup.precision.torch_dtype
        )
    model.to(device)
    seed_trainable(model, winner.workload.seed, winner.workload.opened_std)
    return model


def as_a_cell():
    job = folder.cell(winner.cell).read_job()
    return Stopwatch(build(job)).measure(steps, job.cell.timing, announce=len).tokens_per_s


def last_epoch(kind, model, data, size, epochs=1, **arguments):
    """Steps are as large as the sweep's, on average."""
    arguments |= winner.setup.precision.training_arguments | {
        "per_device_train_batch_size": size,
        "num_train_epochs": epochs,
    }
    arguments["gradient_accumulation_steps"] = -(-len(rows) // (size * len(steps)))
    arguments |= {"dataloader_num_workers": 2, "dataloader_prefetch_factor": 16}
    arguments["dataloader_persistent_workers"] = True  # or ending them would be a part of each short epoch
    quiet = {"save_strategy": "no", "logging_strategy": "no", "report_to": "none", "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as out:
        args = TrainingArguments(out, learning_rate=1e-5, use_cpu=device.type == "cpu", **quiet, **arguments)
        kind(model, args, DataCollatorForSeq2Seq(tokenizer), data, callbacks=[clock := Clock(data)]).train()
    return clock.tokens_per_s


def evened(size):
    """Batches as grouping by length makes them of a large data set: a token apart, so with next to no padding."""
    ordered, data = sorted(rows, key=lambda row: -len(row["labels"])), []
    for group in (ordered[start : start + size] for start in range(0, len(rows), size)):
        mean = sum(len(row["labels"]) for row in group) // len(group)
        data += [{key: ids[index % 2 - mean :] for key, ids in group[0].items()} for index in range(len(group))]
    return data


def stock(model, size, checkpointing, even):
    arguments = {"use_liger_kernel": device.type == "cuda", "gradient_checkpointing": checkpointing}
    arguments["train_sampling_strategy"] = "sequential" if even else "group_by_length"
    model.gradient_checkpointing_disable()
    # The same batches through one layer first: that plans attention for each shape, at a fraction of the cost.
    for layers in (1, model.config.num_hidden_layers):
        model.config.num_hidden_layers = layers
        try:
            speed = last_epoch(Trainer, model, evened(size) if even else rows, size, **arguments)
        except torch.OutOfMemoryError:
            speed = 0
    batches = f"{'evened' if even else 'grouped'} batches of {size}, checkpointing {'on' if checkpointing else 'off'}"
    print(f"stock Trainer, {batches}:", f"{speed:,.0f} tokens/s" if speed else "out of memory")
    return speed


here = as_a_cell()
print(f"the winner: {winner.tokens_per_s:,.0f} tokens/s as reported, and {here:,.0f} here")
epoch = rows * max(1, EPOCH_STEPS // len(steps))
with patch.object(Shadow, "admit", timed_check):
    mixed = last_epoch(sweeper.with_winner(Trainer, winner, strict=True), new_model(), epoch, size=3, epochs=2)
print(f"training: {peak_gb():.1f} GB")
print(f"with the mixin: {mixed:,.0f} tokens/s, or {mixed / winner.tokens_per_s:.1%} and {mixed / here:.1%} of those")
if "--stock" in sys.argv[2:]:
    model = new_model()
    best = max(stock(model, *settings) for settings in STOCK)
    print(f"the mixin is {mixed / best:.2f}x stock Trainer at its best")

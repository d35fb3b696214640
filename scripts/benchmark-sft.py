"""TRL's SFTTrainer on a GPU, under sweeper's best known setup for each row, or under Unsloth at its best.

    .venv/bin/python scripts/benchmark-sft.py ROW... [OVERRIDE...] [--sweep DIR] [--profile]
    PYTHON_WITH_UNSLOTH scripts/benchmark-sft.py ROW... --unsloth --tokenizer DIR

A figure is real tokens per second in the last epoch. Unsloth needs flash-attn, or it runs at half its speed. On long
examples it gets batches of a token budget, which its arguments cannot express.
"""

# ruff: noqa: E402, since Unsloth has to be imported first
import argparse
import csv
import gc
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LINEAR = "adapter.targets=[q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj]"
TUNED = "precision=bf16 batching=packed fusion=triton checkpointing=partial"
LONG = f"data=benchmark step_tokens=32768 {TUNED} attention=cudnn"
SHORT = f"data=short step_tokens=2000 {TUNED} attention=flash budget=4k graphs=cuda {LINEAR}"
ATTENTION = "adapter.targets=[q_proj,k_proj,v_proj,o_proj]"
MOE = f"model=qwen3-30b-a3b model.shape.num_hidden_layers=8 {ATTENTION} {LONG} budget=32k"
ROWS = {
    "short": f"model=qwen3-4b {SHORT}",
    "short-0.6b": f"model=qwen3-0.6b {SHORT}",
    "moe": MOE,
    "moe-balanced": MOE,  # with the model's default balancing loss
    "moe-lora": MOE,  # with LoRA on the experts too
    "dropout": f"model=qwen3-4b {LINEAR} adapter.dropout=0.05 {LONG} budget=12k",
    "dense": f"model=qwen3-4b {LINEAR} {LONG} budget=12k",
}
BATCH, UNSLOTH_BUDGET, KERNELS_SHOWN = 8, 12_288, 40

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("words", nargs="+", metavar="ROW", help=f"{', '.join(ROWS)}; or KEY=VALUE, for every row")
parser.add_argument("--sweep", type=Path, help="first sweep the row in DIR/ROW, and then train with the winner")
parser.add_argument("--profile", action="store_true", help="list the kernels of two steps")
parser.add_argument("--unsloth", action="store_true")
parser.add_argument("--tokenizer", help="for Unsloth, which loads one though the examples are token ids")
options = parser.parse_args()
if options.unsloth:
    os.environ |= {"HF_HUB_OFFLINE": "1", "UNSLOTH_DISABLE_STATISTICS": "1"}
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    from unsloth import FastLanguageModel  # before transformers, which it patches

import datasets
import msgspec
import peft
import torch
import transformers
from torch.profiler import ProfilerActivity
from trl import SFTConfig, SFTTrainer

import sweeper
from sweeper.config import Lengths, Workload
from sweeper.models.byte_tokenizer import byte_tokenizer
from sweeper.options.setup import Setup
from sweeper.plan.composer import composing
from sweeper.records import Winner


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.epochs_s = []

    def on_epoch_begin(self, *_, **__):
        self.start = self._now()

    def on_epoch_end(self, *_, **__):
        self.epochs_s.append(self._now() - self.start)

    def _now(self):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()


def winner_of(row, overrides):
    if options.sweep:
        subprocess.run(
            [sys.executable, "-m", "sweeper", *overrides, f"hydra.sweep.dir={options.sweep / row}"], check=True
        )
        return sweeper.load_winner(options.sweep / row)
    with composing() as composer:
        config = msgspec.to_builtins(composer.compose(overrides).config)
    parts = {"setup": msgspec.convert(config, Setup), "workload": msgspec.convert(config, Workload)}
    unmeasured = dict.fromkeys(["tokens_per_s", "speedup", "peak_memory_gb", "device"])
    return Winner(cell=row, overrides=overrides, device_kind="cuda", lengths=Lengths(0, 0), **unmeasured, **parts)


def examples(workload):
    """Ids of Zipf's distribution, as in text: it decides how evenly experts are loaded."""
    torch.manual_seed(0)
    weights = 1 / torch.arange(1.0, workload.model.shape["vocab_size"] - 1000)
    path = Path(sweeper.__file__).parent / "data/bundled" / workload.data.lengths.removeprefix("bundled:")
    for line in csv.DictReader(path.read_text().splitlines()):
        ids, prompt = (torch.multinomial(weights, int(line["tokens"]), True) + 20).tolist(), -int(line["labelled_last"])
        yield {"input_ids": ids, "labels": [-100] * len(ids[:prompt]) + ids[prompt:]}


def model_and_tokenizer(row, workload):
    adapter, config = workload.adapter, transformers.AutoConfig.for_model(**workload.model.shape)
    if row != "moe-balanced":
        config.router_aux_loss_coef = 0.0
    lora = {"r": adapter.rank, "lora_alpha": adapter.alpha, "lora_dropout": adapter.dropout}
    lora["target_modules"] = adapter.targets
    if row == "moe-lora":
        lora["target_parameters"] = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if not options.unsloth:
        return peft.get_peft_model(model, peft.LoraConfig(**lora, task_type="CAUSAL_LM")), byte_tokenizer()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        del model
        transformers.AutoTokenizer.from_pretrained(options.tokenizer).save_pretrained(folder)
        loading = {"max_seq_length": 16_384, "dtype": torch.bfloat16, "load_in_4bit": False}
        model, tokenizer = FastLanguageModel.from_pretrained(folder, use_gradient_checkpointing=False, **loading)
    return FastLanguageModel.get_peft_model(model, use_gradient_checkpointing=False, **lora), tokenizer


def first_fit(lengths, budget):
    batches = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        fitting = [batch for batch in batches if sum(lengths[each] for each in batch) + lengths[index] <= budget]
        batches += [] if fitting else [[]]
        (fitting or batches[-1:])[0].append(index)
    return batches


class Profiler(transformers.TrainerCallback):
    """Lists the kernels of two steps at the end of the first epoch."""

    def on_step_begin(self, args, state, *_, **__):
        if state.global_step == state.max_steps // state.num_train_epochs - 3:
            torch.cuda.synchronize()
            self.profile, self.last = torch.profiler.profile(activities=[ProfilerActivity.CUDA]), state.global_step + 2
            self.profile.start()

    def on_step_end(self, args, state, *_, **__):
        if state.global_step == vars(self).get("last"):
            self.profile.stop()
            events = sorted(self.profile.key_averages(), key=lambda event: -event.device_time_total)
            print(f"kernels: {(total := sum(event.device_time_total for event in events)) / 2e6:.3f} s per step")
            for event in events[:KERNELS_SHOWN]:
                print(f"{event.device_time_total / total:6.1%} {event.count // 2:6,} calls  {event.key[:120]}")


def run(row, overrides):
    winner = winner_of(row, ROWS[row].split() + overrides)
    rows, short = list(examples(winner.workload)), row.startswith("short")
    lengths, (model, tokenizer) = [len(each["input_ids"]) for each in rows], model_and_tokenizer(row, winner.workload)
    by_budget = options.unsloth and not short
    arguments = {"per_device_train_batch_size": BATCH, "max_length": None, "num_train_epochs": 3 if short else 2}
    arguments["gradient_accumulation_steps"] = 1 if short else 3 if by_budget else 4
    arguments |= {"learning_rate": 1e-5, "optim": "adamw_torch_fused", "gradient_checkpointing": False}
    arguments |= {"bf16": True, "use_cpu": not torch.cuda.is_available()}
    quiet = {"save_strategy": "no", "logging_strategy": "no", "report_to": "none", "disable_tqdm": True}
    kind, clock = SFTTrainer if options.unsloth else sweeper.with_winner(SFTTrainer, winner), Clock()
    with tempfile.TemporaryDirectory() as folder:
        args, data = SFTConfig(folder, **arguments, **quiet), datasets.Dataset.from_list(rows)
        trainer = kind(model=model, args=args, train_dataset=data, processing_class=tokenizer, callbacks=[clock])
        if options.profile:
            trainer.add_callback(Profiler())
        if by_budget:
            batches = {"batch_sampler": first_fit(lengths, UNSLOTH_BUDGET), "collate_fn": trainer.data_collator}
            trainer.get_train_dataloader = lambda: trainer.accelerator.prepare(
                torch.utils.data.DataLoader(rows, **batches)
            )
        loss = trainer.train().training_loss
        *earlier, last = (f"{sum(lengths) / seconds:,.0f}" for seconds in clock.epochs_s)
        allocated, reserved = torch.cuda.max_memory_allocated() / 1e9, torch.cuda.max_memory_reserved() / 1e9
        memory = f"{allocated:.1f} GB allocated, {reserved:.1f} reserved"
        print(f"{row}: {last} tokens/s, after {' and '.join(earlier)}; {memory}; loss {loss:.3f}", flush=True)


for name in (word for word in options.words if "=" not in word):
    run(name, [word for word in options.words if "=" in word])
    torch.compiler.reset()
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

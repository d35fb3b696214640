"""TRL's SFTTrainer on a GPU, under sweeper's best known setup for each row, or under Unsloth at its best.

    python -m benchmarks.sft ROW [OVERRIDE...] [--sweep DIR | --unsloth] [--profile]

The speed is real tokens per second in the last epoch. Unsloth needs flash-attn, or it runs at half its speed. On long
examples it gets batches of a token budget, which its arguments cannot express.
"""

# ruff: noqa: E402, since Unsloth has to be imported first
import argparse
import csv
import gc
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

LINEAR = "adapter.targets=[q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj]"
TUNED = "precision=bf16 batching=packed fusion=triton checkpointing=partial"
LONG = f"data=benchmark step_tokens=32768 {TUNED} attention=cudnn"
SHORT = f"data=short step_tokens=2000 {TUNED} attention=flash budget=4k graphs=cuda {LINEAR}"
ATTENTION = "adapter.targets=[q_proj,k_proj,v_proj,o_proj]"
MOE = f"model=qwen3-30b-a3b model.shape.num_hidden_layers=8 {ATTENTION} {LONG} budget=48k"
DENSE, LEAN = f"model=qwen3-4b {LINEAR} {LONG}", "checkpointing=full offload=activations"
ROWS = {
    "short": f"model=qwen3-4b {SHORT}",
    "moe": MOE,
    "dropout": f"{DENSE} adapter.dropout=0.05 budget=16k",
    "dense": f"{DENSE} budget=16k",
    "lean": f"{DENSE} {LEAN} budget=12k",
    "nf4": f"{DENSE} quantization=nf4 budget=16k",
    "nf4-lean": f"{DENSE} quantization=nf4 {LEAN} budget=12k",
    # Each step is one example of `step_tokens`.
    "longest": f"{DENSE} model=llama-3.1-8b quantization=nf4 {LEAN} budget=8k tiling=mlp"
    " step_tokens=80000 memory_cap_gb=24",
}
BATCH, KERNELS_SHOWN = 8, 40
# Its best of those tried. Short steps keep their eight examples, and so have none.
UNSLOTH_BUDGETS = dict.fromkeys(["dense", "dropout", "nf4"], 12_288) | {
    "lean": 16_384,
    "nf4-lean": 16_384,
    "moe": 36_864,
}
UNSLOTH_MAX_LENGTH = 16_384  # raised for a larger batch, which is packed into one sequence
VERDICT_TOKENS = 8_192  # in a step: the fp32 cells are slow, and the speed is measured afterwards

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("row", choices=ROWS)
parser.add_argument("overrides", nargs="*", metavar="OVERRIDE")
mode = parser.add_mutually_exclusive_group()
mode.add_argument("--sweep", type=Path, help="do not train, but sweep the row in DIR/ROW for its verdict")
mode.add_argument("--unsloth", action="store_true")
parser.add_argument("--profile", action="store_true", help="list the kernels of two steps")
parser.add_argument("--batch-tokens", type=int, help="for Unsloth: another budget")
options = parser.parse_intermixed_args()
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
from benchmarks.figures import now, report
from sweeper.cell import memory
from sweeper.config import AdapterKind, Lengths, Workload
from sweeper.models import quantized
from sweeper.models.byte_tokenizer import byte_tokenizer
from sweeper.options.setup import SETUP_GROUPS, Setup
from sweeper.plan.composer import composing
from sweeper.records import Winner


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.epochs_s = []

    def on_epoch_begin(self, *_, **__):
        self.start = now()

    def on_epoch_end(self, *_, **__):
        self.epochs_s.append(now() - self.start)


def overrides_of(row, *more):
    """A later value of a key replaces an earlier one."""
    return list({word.partition("=")[0]: word for word in (*ROWS[row].split(), *more)}.values())


def sweep(row, overrides):
    """With the row's setup as the baseline, so that it is the only timed cell."""
    shortened = [] if row.startswith("short") else [f"step_tokens={VERDICT_TOKENS}"]
    shortened += [f"data.max_length={VERDICT_TOKENS}"] * (row == "longest")
    words = overrides_of(row, "timing.steps=1", *shortened, *overrides)
    words += [f"baseline.{word}" for word in words if word.partition("=")[0] in SETUP_GROUPS]
    subprocess.run([sys.executable, "-m", "sweeper", *words, f"hydra.sweep.dir={options.sweep / row}"], check=True)


def winner_of(row, overrides):
    """The row's setup as a winner that nothing has measured, and its cap on memory."""
    with composing() as composer:
        config = msgspec.to_builtins(composer.compose(overrides).config)
    parts = {"setup": msgspec.convert(config, Setup), "workload": msgspec.convert(config, Workload)}
    unmeasured = dict.fromkeys(["tokens_per_s", "speedup", "peak_memory_gb", "device"])
    winner = Winner(cell=row, overrides=overrides, device_kind="cuda", lengths=Lengths(0, 0), **unmeasured, **parts)
    return winner, config["memory_cap_gb"]


def examples(row, workload):
    """Ids of Zipf's distribution, as in text: it decides how evenly experts are loaded."""
    torch.manual_seed(0)
    weights = 1 / torch.arange(1.0, workload.model.shape["vocab_size"] - 1000)
    path = Path(sweeper.__file__).parent / "data/bundled" / workload.data.lengths.removeprefix("bundled:")
    whole_step = [dict.fromkeys(["tokens", "labelled_last"], workload.step_tokens)]
    for line in whole_step if row == "longest" else csv.DictReader(path.read_text().splitlines()):
        ids, prompt = (torch.multinomial(weights, int(line["tokens"]), True) + 20).tolist(), -int(line["labelled_last"])
        yield {"input_ids": ids, "labels": [-100] * len(ids[:prompt]) + ids[prompt:]}


def model_and_tokenizer(row, workload, batch_tokens):
    adapter, config = workload.adapter, transformers.AutoConfig.for_model(**workload.model.shape)
    config.router_aux_loss_coef = 0.0
    lora = {"r": adapter.rank, "lora_alpha": adapter.alpha, "lora_dropout": adapter.dropout}
    lora["target_modules"] = adapter.targets
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if not options.unsloth:
        if (in_4_bits := workload.quantization).active:
            quantized.quantize(model, in_4_bits.kind, in_4_bits.double, model.device)
        if adapter.kind is AdapterKind.lora:
            model = peft.get_peft_model(model, peft.LoraConfig(**lora, task_type="CAUSAL_LM"))
        return model, byte_tokenizer()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        del model
        tokenizer = byte_tokenizer()  # it loads one, though the examples are token ids
        tokenizer.add_special_tokens({"pad_token": "<pad>"})
        tokenizer.save_pretrained(folder)
        loading = {"dtype": torch.bfloat16, "load_in_4bit": workload.quantization.active}
        loading["max_seq_length"] = max(UNSLOTH_MAX_LENGTH, batch_tokens or 0)
        kept = {"use_gradient_checkpointing": "unsloth" if row.endswith("lean") else False}
        model, tokenizer = FastLanguageModel.from_pretrained(folder, **kept, **loading)
    return FastLanguageModel.get_peft_model(model, **kept, **lora), tokenizer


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


def train(row, winner, cap_gb, batch_tokens):
    """With `batch_tokens`, batches are packed by hand to that budget."""
    rows, short, lean = list(examples(row, winner.workload)), row.startswith("short"), row.endswith("lean")
    lengths = [len(each["input_ids"]) for each in rows]
    model, tokenizer = model_and_tokenizer(row, winner.workload, batch_tokens)
    long_accumulation = max(1, round(winner.workload.step_tokens / batch_tokens)) if batch_tokens else 4
    arguments = {"per_device_train_batch_size": BATCH, "max_length": None, "num_train_epochs": 3 if short else 2}
    arguments["gradient_accumulation_steps"] = 1 if short else long_accumulation
    arguments |= {"learning_rate": 1e-5, "optim": "adamw_torch_fused", "gradient_checkpointing": lean}
    arguments |= {"bf16": True, "use_cpu": not torch.cuda.is_available()}
    quiet = {"save_strategy": "no", "logging_strategy": "no", "report_to": "none", "disable_tqdm": True}
    kind, clock = SFTTrainer if options.unsloth else sweeper.with_winner(SFTTrainer, winner, True), Clock()
    with tempfile.TemporaryDirectory() as folder:
        args, data = SFTConfig(folder, **arguments, **quiet), datasets.Dataset.from_list(rows)
        trainer = kind(model=model, args=args, train_dataset=data, processing_class=tokenizer, callbacks=[clock])
        if options.profile:
            trainer.add_callback(Profiler())
        if batch_tokens:
            batches = {"batch_sampler": first_fit(lengths, batch_tokens), "collate_fn": trainer.data_collator}
            trainer.get_train_dataloader = lambda: trainer.accelerator.prepare(
                torch.utils.data.DataLoader(rows, **batches)
            )
        if torch.cuda.is_available():
            gc.collect()
            memory.reset_peak(torch.device("cuda"))
            memory.cap(cap_gb or math.inf)
        loss = trainer.train().training_loss
    host_gb = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0) / 1e9
    print(f"The mean loss is {loss:.3f}, and {host_gb:.1f} GB are pinned on the host.")
    report(sum(lengths) / clock.epochs_s[-1])


if options.sweep:
    sweep(options.row, options.overrides)
else:
    budget = options.batch_tokens or UNSLOTH_BUDGETS.get(options.row)
    winner, cap_gb = winner_of(options.row, overrides_of(options.row, *options.overrides))
    train(options.row, winner, cap_gb, budget if options.unsloth else None)

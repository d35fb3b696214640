"""An ordinary TRL script, for scripts/benchmark-tune: LoRA on a seeded Qwen3-4B shape, with the benchmark's lengths.

Its settings are those that people write: micro-batch 2, accumulation 8, gradient checkpointing and LoRA dropout 0.05.
"""

import argparse
import csv
import json
import random
import string
import time
from itertools import cycle, islice
from pathlib import Path

import torch
import transformers
import trl
import yaml
from datasets import Dataset
from peft import LoraConfig

from sweeper.models.byte_tokenizer import byte_tokenizer

ROOT = Path(__file__).parents[1]
BATCH, ACCUMULATION = 2, 8
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
TINY = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
TINY |= {"head_dim": 16, "vocab_size": 260}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("objective", choices=["sft", "dpo"])
parser.add_argument("--layers", type=int, default=36)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--tiny", action="store_true", help="a narrow model and short examples, for a CPU")
parser.add_argument("--stop-after", type=int, help="stop early, on the same first steps")
parser.add_argument("--times", type=Path, help="write when each step ended, and the peak memory, to this JSON file")
parser.add_argument("--mixin", metavar="DIR", help="train with this winner through sweeper.with_winner")
options = parser.parse_args()
on_gpu, draw = torch.cuda.is_available(), random.Random(0)


class Clock(transformers.TrainerCallback):
    """Waits for the GPU only where a figure starts or ends, so that steps overlap as they would without it."""

    def __init__(self):
        self.ends = []

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == options.stop_after
        if on_gpu and (state.global_step == 1 or control.should_training_stop):
            torch.cuda.synchronize()
        self.ends.append(time.time())


def rows(vocabulary):
    lines = list(csv.DictReader((ROOT / "sweeper/data/bundled/benchmark.csv").read_text().splitlines()))
    for line in islice(cycle(lines), options.steps * BATCH * ACCUMULATION):
        tokens, answer = (max(2, int(line[key]) // (32 if options.tiny else 1)) for key in ("tokens", "labelled_last"))
        prompt = max(1, tokens - answer)
        if options.objective == "sft":
            ids = torch.randint(vocabulary, (prompt + answer,)).tolist()
            yield {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}
        else:  # a letter is a token
            lengths = {"prompt": prompt, "chosen": answer, "rejected": max(1, round(answer * draw.uniform(0.5, 1)))}
            yield {key: "".join(draw.choices(string.ascii_letters, k=length)) for key, length in lengths.items()}


transformers.set_seed(0)
shape = yaml.safe_load((ROOT / "conf/model/qwen3-4b.yaml").read_text())["shape"]
shape |= {"num_hidden_layers": options.layers} | (TINY if options.tiny else {})
data = Dataset.from_list(list(rows(shape["vocab_size"])))
with torch.device("cuda" if on_gpu else "cpu"):
    dtype = torch.bfloat16 if on_gpu else torch.float32
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**shape), dtype=dtype)

kind, config = (trl.SFTTrainer, trl.SFTConfig) if options.objective == "sft" else (trl.DPOTrainer, trl.DPOConfig)
if options.mixin:
    import sweeper

    kind = sweeper.with_winner(kind, options.mixin)
arguments = config(
    output_dir="trained/benchmark",
    per_device_train_batch_size=BATCH,
    gradient_accumulation_steps=ACCUMULATION,
    gradient_checkpointing=True,
    num_train_epochs=1,
    learning_rate=1e-5,
    max_length=None,
    bf16=on_gpu,
    save_strategy="no",
    disable_tqdm=True,
)
trainer = kind(
    model=model,
    args=arguments,
    train_dataset=data,
    processing_class=byte_tokenizer(),
    peft_config=LoraConfig(r=32, lora_alpha=64, lora_dropout=0.05, target_modules=TARGETS, task_type="CAUSAL_LM"),
    callbacks=[clock := Clock()],
)
trainer.train()
if options.times:
    peak_gb = torch.cuda.max_memory_allocated() / 1e9 if on_gpu else None
    options.times.write_text(json.dumps({"ends": clock.ends, "peak_gb": peak_gb}))

"""Fine-tuning jobs as people write them, on seeded weights of real shapes. It does not use sweeper to train.

    python scripts/everyday_job.py JOB MODELS [--steps N] [--tiny]

The first call saves the job's model under MODELS, and only later ones train. No batch comes twice.
"""

import argparse
import json
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers
import trl
from datasets import Dataset
from peft import LoraConfig

from sweeper.models.byte_tokenizer import byte_tokenizer

LLAMA_8B = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128_256}
GEMMA_4B = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10_240, "num_hidden_layers": 34}
GEMMA_4B |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "vocab_size": 262_208}
GEMMA_4B |= {"sliding_window": 1024}
TINY = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16, "vocab_size": 260}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
BATCH, ACCUMULATION = 2, 4
ON_GPU = torch.cuda.is_available()
DTYPE = torch.bfloat16 if ON_GPU else torch.float32


@dataclass
class Job:
    shape: dict
    in_4_bits: bool
    median: int  # of its examples' lengths, which are log-normal
    longest: int
    system_prompt: int = 0  # unlabelled tokens that come before each example


JOBS = {
    "qlora": Job(LLAMA_8B, in_4_bits=True, median=170, longest=2048),
    "gemma": Job(GEMMA_4B, in_4_bits=False, median=750, longest=4096),
    "agent": Job(LLAMA_8B, in_4_bits=True, median=250, longest=800, system_prompt=1200),
}


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.ends = []

    def on_step_end(self, args, state, control, **_):
        if ON_GPU and state.global_step in (1, state.max_steps // 2, state.max_steps):
            torch.cuda.synchronize()
        self.ends.append(time.time())


def folder_of(job, models):
    return models / job.shape["model_type"]


def save_model(job, models, tiny):
    config = transformers.AutoConfig.for_model(**job.shape | (TINY if tiny else {}), max_position_embeddings=32_768)
    transformers.set_seed(0)
    with torch.device("cuda" if ON_GPU else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE)
    if job.in_4_bits:
        nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": DTYPE}
        quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, **nf4)
        with tempfile.TemporaryDirectory() as whole:
            model.save_pretrained(whole)
            model = type(model).from_pretrained(whole, quantization_config=quantization, dtype=DTYPE)
    model.save_pretrained(folder_of(job, models))


def examples(job, count, vocabulary, shrink):
    random = np.random.default_rng(0)
    prompt = random.integers(3, vocabulary, job.system_prompt // shrink).tolist()
    lengths = np.minimum(job.median * random.lognormal(0, 0.65, count), job.longest) // shrink
    for length in np.maximum(lengths, 4).astype(int):
        ids = random.integers(3, vocabulary, length).tolist()
        yield {"input_ids": prompt + ids, "labels": [-100] * len(prompt) + ids}


def make_trainer(job, models, steps, tiny):
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder_of(job, models), dtype=DTYPE)
    rows = examples(job, steps * BATCH * ACCUMULATION, model.config.vocab_size, 16 if tiny else 1)
    arguments = trl.SFTConfig(
        output_dir="trained/everyday",
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=ACCUMULATION,
        gradient_checkpointing=True,
        num_train_epochs=1,
        learning_rate=2e-5,
        optim="adamw_8bit" if job.in_4_bits else "adamw_torch_fused",
        max_length=None,
        bf16=ON_GPU,
        save_strategy="no",
        logging_steps=100,
        disable_tqdm=True,
    )
    return trl.SFTTrainer(
        model=model,
        args=arguments,
        train_dataset=Dataset.from_list(list(rows)),
        processing_class=byte_tokenizer(),
        peft_config=LoraConfig(r=16, lora_alpha=16, target_modules=TARGETS, task_type="CAUSAL_LM"),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("models", type=Path)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--tiny", action="store_true", help="a small model and short examples, for a CPU")
    options = parser.parse_args()
    job = JOBS[options.job]
    if not folder_of(job, options.models).exists():
        save_model(job, options.models, options.tiny)
        return
    trainer = make_trainer(job, options.models, options.steps, options.tiny)
    trainer.add_callback(clock := Clock())
    began = time.time()
    trainer.train()
    half = options.steps // 2
    mean_tokens = np.mean(list(map(len, trainer.train_dataset["input_ids"]))) * BATCH * ACCUMULATION
    figures = {
        "first step, s": clock.ends[0] - began,
        "tokens/s in the second half": mean_tokens * (options.steps - half) / (clock.ends[-1] - clock.ends[half - 1]),
        "peak GB": torch.cuda.max_memory_allocated() / 1e9 if ON_GPU else 0,
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()

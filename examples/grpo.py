"""GRPO with LoRA. An answer earns more the nearer its first number is to the sum that the prompt asks for."""

import argparse
import re

import torch
from datasets import load_dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed
from trl import GRPOConfig, GRPOTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="inputs/model")
parser.add_argument("--data", default="inputs/preferences.jsonl")
parser.add_argument("--output", default="trained/grpo")
parser.add_argument("--lr", type=float, default=1e-4)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--answer-tokens", type=int, default=32)
options = parser.parse_args()


def closeness(completions: list[str], chosen: list[str], **_: object) -> list[float]:
    numbers = [re.search(r"\d{1,9}", text) for text in completions]
    pairs = zip(numbers, map(int, chosen), strict=True)
    return [min(int(found[0]), right) / max(int(found[0]), right) if found else -1.0 for found, right in pairs]


set_seed(1)
config = GRPOConfig(
    output_dir=options.output,
    learning_rate=options.lr,
    max_steps=options.steps,
    num_generations=4,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    max_completion_length=options.answer_tokens,
    bf16=torch.cuda.is_available(),
)
trainer = GRPOTrainer(
    model=AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32),
    reward_funcs=closeness,
    args=config,
    train_dataset=load_dataset("json", data_files=options.data, split="train"),
    processing_class=AutoTokenizer.from_pretrained(options.model),
    peft_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.train()
trainer.save_model()

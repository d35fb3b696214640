"""Supervised fine-tuning with LoRA. It asks for speed-ups itself: packing, and on a GPU, Liger and bf16."""

import argparse

import torch
from datasets import load_dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="inputs/model")
parser.add_argument("--data", default="inputs/sft.jsonl")
parser.add_argument("--output", default="trained/sft")
parser.add_argument("--lr", type=float, default=2e-4)
parser.add_argument("--epochs", type=float, default=1)
parser.add_argument("--max-length", type=int, default=256)
options = parser.parse_args()

on_gpu = torch.cuda.is_available()
config = SFTConfig(
    output_dir=options.output,
    learning_rate=options.lr,
    num_train_epochs=options.epochs,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    max_length=options.max_length,
    packing=True,
    use_liger_kernel=on_gpu,
    bf16=on_gpu,
    seed=1,
)
trainer = SFTTrainer(
    model=options.model,
    args=config,
    train_dataset=load_dataset("json", data_files=options.data, split="train"),
    peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.train()
trainer.save_model()

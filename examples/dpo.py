"""Direct preference optimisation of a whole model, against a frozen copy of it."""

import argparse

import torch
from datasets import load_dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed
from trl import DPOConfig, DPOTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="inputs/model")
parser.add_argument("--data", default="inputs/preferences.jsonl")
parser.add_argument("--output", default="trained/dpo")
parser.add_argument("--lr", type=float, default=1e-4)
parser.add_argument("--epochs", type=float, default=1)
options = parser.parse_args()

set_seed(1)
config = DPOConfig(
    output_dir=options.output,
    learning_rate=options.lr,
    num_train_epochs=options.epochs,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    bf16=torch.cuda.is_available(),
)
trainer = DPOTrainer(
    model=AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32),
    ref_model=AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32),
    args=config,
    train_dataset=load_dataset("json", data_files=options.data, split="train"),
    processing_class=AutoTokenizer.from_pretrained(options.model),
)
trainer.train()
trainer.save_model()

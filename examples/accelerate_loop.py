"""Fine-tune a causal language model with LoRA, in a loop that Accelerate places on the devices."""

import argparse

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from datasets import load_dataset
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, get_linear_schedule_with_warmup


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="inputs/model")
    parser.add_argument("--data", default="inputs/sft.jsonl")
    parser.add_argument("--output", default="trained/accelerate")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--accumulate", type=int, default=2)
    parser.add_argument("--bf16", action="store_true")
    return parser.parse_args()


def load(options):
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16 if options.bf16 else torch.float32)
    model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))

    def tokenize(row):
        prompt, completion = tokenizer([row["prompt"], row["completion"]], add_special_tokens=False)["input_ids"]
        return {"input_ids": prompt + completion, "labels": [-100] * len(prompt) + completion}

    data = load_dataset("json", data_files=options.data, split="train")
    return model, tokenizer, data.map(tokenize, remove_columns=data.column_names)


def train(model, optimizer, loader, options):
    precision = "bf16" if options.bf16 else "no"
    accelerator = Accelerator(gradient_accumulation_steps=options.accumulate, mixed_precision=precision)
    schedule = get_linear_schedule_with_warmup(optimizer, 2, len(loader) // options.accumulate)
    model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
    model.train()
    for index, batch in enumerate(loader):
        with accelerator.accumulate(model):
            loss = model(**batch, use_cache=False).loss
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        if index % 20 == 0:
            accelerator.print(f"batch {index}: loss {loss.item():.4f}")
    if accelerator.is_main_process:
        accelerator.unwrap_model(model).save_pretrained(options.output)


if __name__ == "__main__":
    options = parse()
    model, tokenizer, data = load(options)
    loader = DataLoader(data, options.batch, shuffle=True, collate_fn=DataCollatorForSeq2Seq(tokenizer))
    train(model, torch.optim.AdamW(model.parameters(), lr=2e-4), loader, options)

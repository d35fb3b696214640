"""A text classifier on a language model. It sets no seed, so its head and its split differ from run to run."""

import argparse

import torch
from datasets import load_dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="inputs/model")
parser.add_argument("--data", default="inputs/labelled.jsonl")
parser.add_argument("--output", default="trained/classifier")
parser.add_argument("--lr", type=float, default=2e-4)
parser.add_argument("--epochs", type=float, default=1)
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
model = AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=2, dtype=torch.float32)
data = load_dataset("json", data_files=options.data, split="train")
data = data.map(lambda rows: tokenizer(rows["text"], truncation=True, max_length=512), batched=True)
data = data.train_test_split(test_size=0.1)

arguments = TrainingArguments(
    output_dir=options.output,
    learning_rate=options.lr,
    num_train_epochs=options.epochs,
    per_device_train_batch_size=8,
    eval_strategy="epoch",
    logging_steps=5,
)
trainer = Trainer(
    model,
    arguments,
    train_dataset=data["train"],
    eval_dataset=data["test"],
    processing_class=tokenizer,
    compute_metrics=lambda found: {"accuracy": (found.predictions.argmax(-1) == found.label_ids).mean()},
)
trainer.train()
trainer.save_model()

"""Train an encoder to embed a question near its answer. The batch's other answers are the negatives."""

import argparse

import torch
from datasets import load_dataset
from torch.nn import functional as F
from torch.utils.data import DataLoader
from transformers import AutoModel, AutoTokenizer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TEMPERATURE = 0.05


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="inputs/encoder")
    parser.add_argument("--data", default="inputs/sft.jsonl")
    parser.add_argument("--output", default="trained/embeddings")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--bf16", action="store_true")
    return parser.parse_args()


def load(options):
    torch.manual_seed(0)
    encoder = AutoModel.from_pretrained(options.model, add_pooling_layer=False)
    return encoder.to(DEVICE).train(), AutoTokenizer.from_pretrained(options.model)


def embed(encoder, inputs):
    hidden = encoder(**inputs).last_hidden_state
    return F.normalize((hidden * inputs["attention_mask"][..., None]).sum(1), dim=-1)


def train(encoder, tokenizer, optimizer, options, **padding):
    def tokenize(texts):
        return tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt", **padding)

    data = load_dataset("json", data_files=options.data, split="train")
    for epoch in range(options.epochs):
        for rows in DataLoader(data, options.batch, shuffle=True, drop_last=True):
            questions, answers = tokenize(rows["prompt"]).to(DEVICE), tokenize(rows["completion"]).to(DEVICE)
            with torch.autocast(DEVICE, torch.bfloat16, enabled=options.bf16):
                scores = embed(encoder, questions) @ embed(encoder, answers).T / TEMPERATURE
                loss = F.cross_entropy(scores, torch.arange(len(scores), device=DEVICE))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        print(f"epoch {epoch}: loss {loss.item():.4f}")
    encoder.save_pretrained(options.output)


if __name__ == "__main__":
    options = parse()
    encoder, tokenizer = load(options)
    train(encoder, tokenizer, torch.optim.AdamW(encoder.parameters(), lr=5e-5), options)

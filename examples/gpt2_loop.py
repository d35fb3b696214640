"""Pretrain a GPT-2 in a plain loop, in fp32, with its attention written out."""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def attend(self, queries, keys, values):
        scores = queries @ keys.transpose(-2, -1) / math.sqrt(keys.size(-1))
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        return scores.masked_fill(future, -math.inf).softmax(-1) @ values

    def forward(self, hidden):
        by_head = self.qkv(self.attention_norm(hidden)).unflatten(-1, (3, self.heads, -1))
        attended = self.attend(*by_head.permute(2, 0, 3, 1, 4).unbind())
        hidden = hidden + self.out(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


class GPT(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.tokens = nn.Embedding(options.vocabulary, options.width)
        self.positions = nn.Embedding(options.context, options.width)
        self.blocks = nn.ModuleList(Block(options.width, options.heads) for _ in range(options.layers))
        self.norm = nn.LayerNorm(options.width)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, ids, targets):
        hidden = self.tokens(ids) + self.positions.weight[: ids.size(1)]
        for block in self.blocks:
            hidden = block(hidden)
        logits = F.linear(self.norm(hidden), self.tokens.weight)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="inputs/tokens.bin")
    parser.add_argument("--output", type=Path, default="trained/gpt2")
    parser.add_argument("--vocabulary", type=int, default=258)
    parser.add_argument("--context", type=int, default=32)
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--heads", type=int, default=4)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--accumulate", type=int, default=2)
    parser.add_argument("--steps", type=int, default=24)
    return parser.parse_args()


def draw_batch(data, options):
    starts = torch.randint(len(data) - options.context, (options.batch,))
    rows = np.stack([data[start : start + options.context + 1] for start in starts])
    rows = torch.from_numpy(rows.astype(np.int64)).to(DEVICE)
    return rows[:, :-1], rows[:, 1:]


def train(model, optimizer, options):
    data = np.memmap(options.data, dtype=np.uint16, mode="r")
    for step in range(options.steps):
        for group in optimizer.param_groups:
            group["lr"] = 3e-4 * (1.1 + math.cos(math.pi * step / options.steps))
        for _ in range(options.accumulate):
            loss = model(*draw_batch(data, options))
            (loss / options.accumulate).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    options = parse()
    torch.manual_seed(0)
    model = GPT(options).to(DEVICE)
    train(model, torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1), options)
    options.output.mkdir(parents=True, exist_ok=True)
    torch.save(model.state_dict(), options.output / "model.pt")

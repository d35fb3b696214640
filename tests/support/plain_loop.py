"""A training step in plain PyTorch, which shares no code with sweeper."""

import torch
import torch.nn.functional as F


def plain_step(model, examples):
    losses = []
    for example in examples:
        ids, labelled = torch.tensor(example.ids), torch.tensor(example.labelled)
        logits = model(input_ids=ids[None]).logits[0]
        losses.append(F.cross_entropy(logits[:-1], ids[1:], reduction="none")[labelled[1:]])
    losses = torch.cat(losses)
    losses.mean().backward()
    return losses.detach()

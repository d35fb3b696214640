"""Users' own tasks."""

import torch
import torch.nn.functional as F
from torch import nn

from sweeper import Task


class Regression(Task):
    def __init__(self, width=16, by_hand=False, wrongly=False):
        self.width, self.by_hand, self.wrongly = width, by_hand, wrongly

    def build(self):
        return nn.Sequential(nn.Linear(4, self.width), nn.Tanh(), nn.Linear(self.width, 1))

    def examples(self):
        return [torch.randn(rows, 4) for rows in range(5, 60)]

    def terms(self, example):
        return len(example)

    def loss(self, model, examples):
        rows = torch.cat(examples).to(self.device)
        guess, target = model(rows)[:, 0].float(), rows.sum(1)
        if self.wrongly:
            return F.mse_loss(guess, target)
        return (guess - target) ** 2 if self.by_hand else F.mse_loss(guess, target, reduction="none")


class Unseeded(Regression):
    def examples(self):
        torch.seed()
        return super().examples()


class Incomplete(Task):
    def build(self):
        return nn.Linear(1, 1)

"""Users' tasks whose models are random in other ways than dropout."""

import torch
from tasks import Regression
from torch import nn


class DropPath(nn.Module):
    def __init__(self, rate_name):
        super().__init__()
        self.rate_name = rate_name
        if rate_name:
            setattr(self, rate_name, 0.7 if rate_name == "keep" else 0.3)

    def forward(self, x):
        keep = getattr(self, "keep", 1 - getattr(self, self.rate_name or "", 0.3))
        return x if keep == 1 else x * (torch.rand(len(x), 1) < keep) / keep


class StochasticDepth(Regression):
    def __init__(self, rate_name):
        super().__init__()
        self.rate_name = rate_name

    def build(self):
        return super().build().insert(2, DropPath(self.rate_name))

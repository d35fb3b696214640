"""Equilibrium propagation: a state relaxes to a fixed point, and two nudged ones give the gradient by contrast."""

import torch
from torch import Tensor, nn

from sweeper import Task

INPUTS = 32
OUTPUTS = 8
BLOCK = 10  # iterations in one call, and so in one compiled graph


class Relaxation(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        lateral = torch.randn(width, width) * 0.2 / width**0.5  # weak enough for a single fixed point
        self.lateral = nn.Parameter(lateral + lateral.T)
        self.inward = nn.Parameter(torch.randn(INPUTS, width) / INPUTS**0.5)
        self.outward = nn.Parameter(torch.randn(width, OUTPUTS) / width**0.5)

    def forward(self, state: Tensor, drive: Tensor, targets: Tensor, nudge: Tensor) -> Tensor:
        for _ in range(BLOCK):
            pull = (targets - state @ self.outward) @ self.outward.T
            state = state.lerp(torch.tanh(drive + state @ self.lateral + nudge * pull).to(state), 0.5)
        return state


class FixedPoint(Task):
    unit = "iterations"  # of one example's state

    def __init__(self, width: int, iterations: int, nudge: float) -> None:
        self.width = width
        self.blocks = iterations // BLOCK
        self.nudge = nudge

    def build(self) -> nn.Module:
        return Relaxation(self.width)

    def examples(self) -> list[Tensor]:
        return list(torch.randn(256, INPUTS + OUTPUTS))

    def tokens(self, example: Tensor) -> int:
        return 3 * self.blocks * BLOCK

    def step(self, model: Relaxation, examples: list[Tensor]) -> dict[str, Tensor]:
        inputs, targets = torch.stack(examples).to(self.device).split([INPUTS, OUTPUTS], dim=1)
        drive = inputs @ model.inward

        def relax(state: Tensor, nudge: float) -> Tensor:
            strength = torch.full((1,), nudge, dtype=state.dtype, device=self.device)
            for _ in range(self.blocks):
                state = model(state, drive, targets, strength)
            return state

        free = relax(torch.zeros_like(drive, dtype=model.lateral.dtype), 0.0)
        towards = relax(free, self.nudge)
        away = relax(free, -self.nudge)
        contrast = (away - towards) / (2 * self.nudge)
        middle = (away + towards) / 2
        return {
            "loss": (free @ model.outward - targets).square().sum() / 2,
            "inward": inputs.T @ contrast,
            "lateral": middle.T @ contrast,
        }

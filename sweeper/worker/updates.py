"""Checking the optimizer's step, and moving the weights alike in every cell before the later checked step."""

import math

import torch

from sweeper.kernels import noise
from sweeper.records import Update
from sweeper.worker.optimizers import make_optimizers
from sweeper.worker.training import Training

FLOOR = 0.1  # of a typical change, for tensors that hardly move
PERTURBATION = 0.02  # of each tensor's size: far more than the logic check can see, and far less than would harm


def snapshot(training: Training) -> dict[str, torch.Tensor]:
    return {name: weight.detach().to("cpu", torch.float32, copy=True) for name, weight in training.weights.items()}


@torch.no_grad()
def checked_update(training: Training, start: dict[str, torch.Tensor]) -> Update | None:
    """Make the step's update, and compare it with that of a plain fp32 optimizer on the same gradient.

    Comparing with the reference's update would not work: Adam magnifies the gradient's rounding to a full step.
    """
    norm, device = training.clip().item(), training.applied.device
    gradients = training.gradients() if training.weights else {}
    # The built-in optimizers treat each tensor separately, so one at a time saves memory. A user's may not.
    groups = [list(gradients)] if training.settings._target_ else [[name] for name in gradients]
    expected: dict[str, torch.Tensor] = {}
    for names in groups:
        plains = {name: start[name].to(device, copy=True).requires_grad_() for name in names}
        for name, plain in plains.items():
            plain.grad = gradients[name].to(torch.float32, copy=True)
        for optimizer in make_optimizers(plains, training.settings):
            optimizer.step()
        expected |= {name: plain.detach().cpu() for name, plain in plains.items()}
    training.update()
    if not expected or not math.isfinite(norm):
        return None  # the gradient check reports this more clearly

    gaps, changes = {}, {}
    for name, on_host in expected.items():
        plain = on_host.to(device)
        beyond_rounding = (training.weights[name].float() - plain).abs() - torch.finfo().eps * plain.abs()
        gaps[name] = beyond_rounding.nan_to_num(1e9).clamp_min(0).norm().item()
        changes[name] = (plain - start[name].to(device)).norm().item()
    typical = math.hypot(*changes.values()) / math.sqrt(sum(map(torch.numel, expected.values())))
    floors = {name: FLOOR * typical * math.sqrt(tensor.numel()) for name, tensor in expected.items()}
    errors = {name: gaps[name] / (max(changes[name], floors[name]) or 1) for name in expected}
    worst = max(errors, key=errors.__getitem__)
    return Update(worst, min(errors[worst], 1e9))


@torch.no_grad()
def perturb(training: Training, start: dict[str, torch.Tensor], seed: int) -> None:
    """Set the weights to the same noisy copy of `start` in every cell, since real updates differ between cells."""
    for name, weight in training.weights.items():
        values = start[name].to(weight.device)
        factors = 1 + noise.normal(f"{seed}/later/{name}", weight.shape, PERTURBATION, weight.device).float()
        weight.copy_(values * factors)

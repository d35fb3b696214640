"""Checking the optimizer's step, and moving the weights alike in every cell before the later checked step."""

import math

import torch

from sweeper.records.results import Update
from sweeper.worker.optimizers import make_optimizers
from sweeper.worker.training import Training
from sweeper.workloads import noise

FLOOR = 0.1  # of a typical change, for tensors that hardly move
PERTURBATION = 0.02  # of each tensor's size: far more than the logic check can see, and far less than would harm


def snapshot(training: Training) -> dict[str, torch.Tensor]:
    return {name: weight.detach().to("cpu", torch.float32, copy=True) for name, weight in training.weights.items()}


@torch.no_grad()
def checked_update(training: Training, start: dict[str, torch.Tensor]) -> Update | None:
    """Make the step's update, beside a plain fp32 optimizer that is fed the same gradient.

    Against the reference's update nothing would show: Adam magnifies the gradient's rounding to a full step.
    """
    norm, device = training.clip().item(), training.recipe.device
    gradients = training.gradients() if training.weights else {}
    # Ours treat each tensor apart, and one at a time takes no room. Of a user's, nothing is known.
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
        return None  # the gradient's own check has the better complaint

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
    """After real updates each cell's weights are its own, and no two gradients could be compared."""
    for name, weight in training.weights.items():
        values = start[name].to(weight.device)
        factors = 1 + noise.normal(f"{seed}/later/{name}", weight.shape, PERTURBATION, weight.device).float()
        weight.copy_(values * factors)

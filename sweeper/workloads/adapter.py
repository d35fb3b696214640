"""Choosing the weights to train."""

from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from transformers.pytorch_utils import Conv1D

from sweeper.config.workload import Adapter, AdapterKind
from sweeper.errors import BadInput, summary, unknown
from sweeper.workloads import noise
from sweeper.workloads.model import is_router

LORA_A_STD = 0.02


def add_adapter(model: Any, adapter: Adapter) -> None:
    if adapter.kind is AdapterKind.full:
        return
    modules = dict(model.named_modules())
    routers = [name for name, module in modules.items() if is_router(module)]
    linear = {name for name, module in modules.items() if isinstance(module, torch.nn.Linear | Conv1D)}
    choices = sorted({name.rpartition(".")[2] for name in linear.difference(routers)})
    # PEFT is content if any one target matches.
    for target in adapter.targets:
        if not (matches := {name for name in modules if f".{name}".endswith(f".{target}")}):
            raise unknown("adapter target", target, choices)
        if matches.intersection(routers):
            raise BadInput(f"The adapter target '{target}' is a router of experts, which cannot take LoRA.")
    config = LoraConfig(
        r=adapter.rank,
        lora_alpha=adapter.alpha,
        lora_dropout=adapter.dropout,
        target_modules=adapter.targets or "all-linear",
        exclude_modules=routers or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in modules.values()),
    )
    try:
        inject_adapter_in_model(config, model)
    except ValueError as error:
        advice = f"Choose layers with adapter.targets, from: {', '.join(choices)}"
        raise BadInput(f"LoRA cannot be added to this model: {summary(error)}\n{advice}") from error


def trainable(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


@torch.no_grad()
def seed_trainable(model: torch.nn.Module, seed: int, opened_std: float) -> None:
    """Give new tensors the same values in every cell, and leave none at zero, which would hide what is behind."""
    for name, weight in trainable(model).items():
        drawn_by_peft = ".lora_A." in name or ".lora_embedding_B." in name
        if drawn_by_peft or not weight.any():
            std = LORA_A_STD if drawn_by_peft else opened_std
            weight.copy_(noise.normal(f"{seed}/{name}", weight.shape, std, weight.device))

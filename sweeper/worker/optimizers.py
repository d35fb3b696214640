"""The optimizer that a workload names."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from sweeper.config import Optimizer, OptimizerKind
from sweeper.errors import BadInput, Unsupported, summary
from sweeper.user_code import resolve

NOT_FOR_MUON = ("embed", "wte", "wpe", "head")  # embeddings and heads, by these words in their names


def make_optimizers(
    weights: Mapping[str, torch.Tensor], settings: Optimizer, fused: bool = False, sharded: bool = False
) -> list[torch.optim.Optimizer]:
    groups: dict[Any, list[torch.Tensor]] = {}
    for name, weight in weights.items():
        groups.setdefault(_kind(name, weight, settings), []).append(weight)
    if fused and not any(_takes(kind, "fused") for kind in groups):
        raise Unsupported("this optimizer has no fused form")

    optimizers = []
    for kind, tensors in groups.items():
        keywords: dict[str, Any] = {"lr": settings.lr}
        if settings.weight_decay or _takes(kind, "weight_decay"):
            keywords["weight_decay"] = settings.weight_decay
        keywords |= {"fused": True} if fused and _takes(kind, "fused") else {}
        if kind is torch.optim.Muon:  # so that one learning rate serves both it and AdamW
            keywords["adjust_lr_fn"] = "match_rms_adamw"
        if kind is torch.optim.Muon or settings.kind is not OptimizerKind.muon:
            keywords |= settings.args
        if sharded:
            from torch.distributed.optim import ZeroRedundancyOptimizer

            kind = partial(ZeroRedundancyOptimizer, optimizer_class=kind)
        try:
            optimizers.append(kind(tensors, **keywords))
        except (TypeError, ValueError) as error:
            raise BadInput(f"The optimizer cannot be made from optimizer.*: {summary(error)}") from error
    return optimizers


def _kind(name: str, weight: torch.Tensor, settings: Optimizer) -> Any:
    if settings._target_:
        return resolve(settings._target_)
    is_hidden_matrix = weight.ndim == 2 and not any(word in name for word in NOT_FOR_MUON)
    return torch.optim.Muon if settings.kind is OptimizerKind.muon and is_hidden_matrix else torch.optim.AdamW


def _takes(kind: Any, keyword: str) -> bool:
    return keyword in inspect.signature(kind).parameters

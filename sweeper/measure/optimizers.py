"""The optimizer that a workload names."""

from collections.abc import Mapping

import torch

from sweeper.records.config import Optimizer


def make_optimizers(
    weights: Mapping[str, torch.Tensor], settings: Optimizer, fused: bool
) -> list[torch.optim.Optimizer]:
    rates = {"lr": settings.lr, "weight_decay": settings.weight_decay}
    return [torch.optim.AdamW(weights.values(), fused=fused or None, **rates)]  # type: ignore[arg-type]

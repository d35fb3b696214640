"""The optimizer that a workload names."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from sweeper.config import Optimizer, OptimizerKind
from sweeper.errors import BadInput, Unsupported, summary
from sweeper.kernels import noise
from sweeper.user_code import resolve

EMBEDDINGS = ("embed", "wte", "wpe")  # by these words in their names
NOT_FOR_MUON = (*EMBEDDINGS, "head")
TRIAL_SHAPE, TRIAL_CUT = (4, 96, 200), 37  # a matrix and three gradients; the cut lies inside any block of elements
TRIAL_ROUNDING = 1e-5
MOST_AT_ONCE = 2**29  # elements; stepping all tensors at once takes a temporary as large as the weights


def make_optimizers(
    weights: Mapping[str, torch.Tensor], settings: Optimizer, fused: bool = False, sharded: bool = False
) -> list[torch.optim.Optimizer]:
    groups: dict[Any, list[torch.Tensor]] = {}
    for name, weight in weights.items():
        groups.setdefault(_kind(name, weight, settings), []).append(weight)
    if fused and not settings.in_8_bits and not any(_takes(kind, "fused") for kind in groups):  # that one always is
        raise Unsupported("this optimizer has no fused form")

    optimizers = []
    for kind, tensors in groups.items():
        keywords: dict[str, Any] = {"lr": settings.lr}
        if settings.weight_decay or _takes(kind, "weight_decay"):
            keywords["weight_decay"] = settings.weight_decay
        keywords |= {"fused": True} if fused and _takes(kind, "fused") else {}
        if not fused and _takes(kind, "foreach") and sum(map(torch.numel, tensors)) > MOST_AT_ONCE:
            keywords["foreach"] = False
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


def require_elementwise(settings: Optimizer, device: torch.device) -> None:
    """Show that the optimizer updates a matrix's rows alike, whether it is given all of them or each rank's apart."""
    if settings.kind is OptimizerKind.adamw and not settings._target_:
        return
    start, *gradients = noise.normal("elementwise", torch.Size(TRIAL_SHAPE), 1.0, device).float()

    def change(cuts: list[int]) -> torch.Tensor:
        parts = [torch.nn.Parameter(settings.lr * part) for part in start.tensor_split(cuts)]
        optimizers = [each for part in parts for each in make_optimizers({"matrix": part}, settings)]
        for gradient in gradients:
            for part, own in zip(parts, gradient.tensor_split(cuts), strict=True):
                part.grad = own.clone()
            for optimizer in optimizers:
                optimizer.step()
        return torch.cat([*parts]).detach() / settings.lr - start

    whole = change([])
    if (change([TRIAL_CUT]) - whole).norm() > TRIAL_ROUNDING * whole.norm():
        raise Unsupported(
            "this optimizer's update of an element depends on other elements, so it would change if each rank "
            "updated its own rows; try parallel=zero, which keeps tensors whole"
        )


def _kind(name: str, weight: torch.Tensor, settings: Optimizer) -> Any:
    if settings._target_:
        return resolve(settings._target_)
    if settings.in_8_bits and ("lora_" in name or not any(word in name for word in EMBEDDINGS)):
        from bitsandbytes import optim

        return optim.AdamW8bit if settings.kind is OptimizerKind.adamw_8bit else optim.PagedAdamW8bit
    is_hidden_matrix = weight.ndim == 2 and not any(word in name for word in NOT_FOR_MUON)
    return torch.optim.Muon if settings.kind is OptimizerKind.muon and is_hidden_matrix else torch.optim.AdamW


def _takes(kind: Any, keyword: str) -> bool:
    return keyword in inspect.signature(kind).parameters

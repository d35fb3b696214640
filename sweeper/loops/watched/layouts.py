"""Giving a model's feature maps the layout in memory that the script is used to. Noise drawn like them follows it."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

Layouts = list[tuple[int, ...]]  # of each feature map among a call's outputs: its dimensions, the outermost first


def layouts_of(outputs: Any) -> Layouts:
    return [leaf.dim_order() for leaf in tree_leaves(outputs) if _is_feature_map(leaf)]


def in_layouts(outputs: Any, layouts: Layouts) -> Any:
    present = layouts_of(outputs) if layouts else []
    if present == layouts or list(map(len, present)) != list(map(len, layouts)):
        return outputs
    leaves, structure = tree_flatten(outputs)
    wanted = iter(layouts)
    return tree_unflatten(
        [_in_layout(each, next(wanted)) if _is_feature_map(each) else each for each in leaves], structure
    )


def _in_layout(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _is_feature_map(value: object) -> bool:
    return type(value) is Tensor and value.ndim >= 4 and value.layout is torch.strided

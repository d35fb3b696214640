"""Proving that a data loader's workers would make the batches that the script itself would."""

from functools import partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import RandomSampler

from sweeper.libraries import package_of
from sweeper.shadow.copying import same_objects

PACKAGES = {"torch", "torchvision", "datasets", "transformers", "trl", "accelerate", "pathlib"}
ATOMS = (str, bytes, int, float, type(None), torch.dtype, torch.device, range, type)
FEW_ITEMS = 64
DEEPEST = 8


class Unproven(Exception):
    """Workers might give other batches. The message says why."""


class Sources:
    """All that a batch is made from. Each part is a library's, and of a kind whose change can be seen at once."""

    def __init__(self) -> None:
        self._tensors: list[tuple[Tensor, int]] = []
        self._holders: list[tuple[Any, list[Any]]] = []  # each a list or a view of a dict's values, and what it held
        self._seen: set[int] = set()

    def are_unchanged(self) -> bool:
        same_versions = all(tensor._version == version for tensor, version in self._tensors)
        return same_versions and all(same_objects(list(holder), held) for holder, held in self._holders)

    def add(self, value: Any, depth: int = 0) -> None:
        if isinstance(value, ATOMS) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor) and value.is_cpu:
            self._tensors.append((value, value._version))
        elif type(value) in (list, tuple, dict):
            self._add_items(value.values() if isinstance(value, dict) else value, depth)
        elif isinstance(value, partial):
            self.add([value.func, *value.args, value.keywords], depth)
        elif (
            package_of(value) not in PACKAGES
            or isinstance(value, np.ndarray | Tensor | torch.Generator)
            or depth > DEEPEST
        ):
            name = getattr(value, "__qualname__", type(value).__name__)
            raise Unproven(f"`{name}` may hold state that the script changes, or that fetching does")
        elif isinstance(value, MethodType):
            self.add(value.__self__, depth)
        elif package_of(value) == "datasets":  # its table cannot be changed
            self._holders.append((vars(value).values(), list(vars(value).values())))
            self.add(getattr(value, "_format_kwargs", None), depth + 1)
        elif hasattr(value, "padding_side"):  # a tokenizer
            self._holders.append((vars(value).values(), list(vars(value).values())))
        elif not isinstance(value, FunctionType):
            if isinstance(value, RandomSampler) and _shuffles_once(value):
                self._seen.add(id(value.generator))
            self.add(getattr(value, "__dict__", None), depth + 1)

    def _add_items(self, items: Any, depth: int) -> None:
        self._holders.append((items, list(items)))
        for item in items:
            is_fixed = isinstance(item, ATOMS) or (
                type(item) is tuple and all(isinstance(each, ATOMS) for each in item)
            )
            if not is_fixed and len(items) > FEW_ITEMS:
                raise Unproven("the script may change the rows of its data")
            if not is_fixed:
                self.add(item, depth)


def _shuffles_once(sampler: RandomSampler) -> bool:
    """Then it uses its generator only as an epoch begins and ends, and so its indices can be read ahead."""
    return not sampler.replacement and sampler.num_samples <= len(sampler.data_source)

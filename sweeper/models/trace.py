"""Counting the torch calls of one short forward pass, the probe, to see what really runs."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

PROBE_TOKENS = 16
MATMULS = ("linear", "addmm", "mm", "bmm", "matmul", "__matmul__", "einsum", "conv1d", "conv2d", "conv3d")


class Trace(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[str] = Counter()
        self.matmul_dtypes: Counter[torch.dtype] = Counter()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        self.calls[name] += 1
        if name in MATMULS:
            self.matmul_dtypes[result.dtype] += 1
        return result

"""Replaying the reference's expert routing, where a cell's own scores are as good as tied.

Rounding flips close choices, and one flip changes the gradient more than any fault that we look for.
"""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.overrides import TorchFunctionMode

from sweeper.models.structure import expert_blocks

# A tie, as a share of the range of a token's scores. A router that is wrong by more is still seen.
EXACT_TIE, ROUNDED_TIE = 1e-3, 0.25

Choices = dict[str, NDArray[np.int16]]  # by step and by call of topk: one row per token of the step


class Routing:
    def __init__(self, model: Any, exact: bool, recorded: Choices | None, names: Mapping[str, str] = {}) -> None:
        """Without `recorded`, this is the reference, which records. `names` gives the original names of modules."""
        self.recording, self.choices = recorded is None, recorded or {}
        self.tie = EXACT_TIE if exact else ROUNDED_TIE
        self.batch: tuple[str, int, NDArray[np.int64], NDArray[np.int64]] | None = None
        for name, block in expert_blocks(model).items():
            block.forward = torch.compiler.disable(partial(self._forward, names.get(name, name), block.forward))

    def expect(self, step: str, step_tokens: int, places: NDArray[np.int64], rows: NDArray[np.int64]) -> None:
        """The coming micro-batch holds the step's tokens `places` in its `rows`."""
        self.batch = step, step_tokens, places, rows

    def merge(self, by_rank: list[Choices]) -> None:
        """Take in what the ranks of a sharded reference recorded. Each left zeros for the tokens of the others."""
        for key, table in (item for choices in by_rank for item in choices.items()):
            recorded = table.any(axis=1)
            self.choices.setdefault(key, table)[recorded] = table[recorded]

    def _forward(self, name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with _OnTopk(partial(self._choose, name)) if self.batch else nullcontext():
            return forward(*args, **kwargs)

    def _choose(self, name: str, call: int, scores: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
        assert self.batch
        step, step_tokens, places, rows = self.batch
        key = f"{step}/{name}/{call}"
        if self.recording:
            table = self.choices.setdefault(key, np.zeros((step_tokens, own.shape[1]), dtype=np.int16))
            table[places] = own.cpu().numpy()[rows]
        if self.recording or key not in self.choices or self.choices[key].shape[1] != own.shape[1]:
            return own
        theirs = own.clone()
        theirs[rows] = torch.from_numpy(self.choices[key][places]).to(own).clamp(max=scores.shape[1] - 1)
        scores = scores.detach().float()
        shortfall = (scores.gather(1, own) - scores.gather(1, theirs)).sum(1)
        return torch.where((shortfall <= self.tie * (scores.amax(1) - scores.amin(1)))[:, None], theirs, own)


class _OnTopk(TorchFunctionMode):
    def __init__(self, choose: Callable[[int, torch.Tensor, torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.choose, self.calls = choose, 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, torch.Tensor.topk) or not args or args[0].ndim != 2:
            return result
        self.calls += 1
        indices = self.choose(self.calls, args[0], result.indices)
        return torch.return_types.topk((args[0].gather(1, indices), indices))

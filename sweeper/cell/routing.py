"""Replaying the reference's expert routing, where a cell's own scores are as good as tied.

Rounding flips close choices, and one flip changes the gradient more than any fault that we look for. Choices are kept
for each sequence, which is known by its tokens, so they are found again however a loop has batched it.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from numpy.typing import NDArray
from torch.overrides import TorchFunctionMode

from sweeper.batching.layout import Indices, Layout
from sweeper.models.structure import expert_blocks
from sweeper.options.target import Target

# A tie, as a share of the range of a token's scores. A router that is wrong by more is still seen.
EXACT_TIE = 1e-3
ROUNDED_TIE = 0.25

Choices = dict[str, NDArray[np.int16]]  # by step, sequence, block and call of topk: one row per token


@dataclass
class _Batch:
    size: int
    sequences: dict[str, list[Indices]]  # by key: where the copies of that sequence lie


class Routing:
    def __init__(self, target: Target, exact: bool, recorded: Choices | None, names: Mapping[str, str] = {}) -> None:
        """Without `recorded`, this is the reference, which records. `names` gives the original names of modules."""
        self.target = target
        self.recording = recorded is None
        self.choices = recorded or {}
        self.tie = EXACT_TIE if exact else ROUNDED_TIE
        self._latest: _Batch | None = None
        self._latest_with_gradient: _Batch | None = None  # which a backward pass recomputes
        # Made once, since a compiled layer compiles again for each new function that it meets.
        self._forwards = {
            block: torch.compiler.disable(partial(self._forward, names.get(name, name), block.forward))
            for name, block in expert_blocks(target.model).items()
        }

    @contextmanager
    def during(self, step: str) -> Iterator[None]:
        """Record or replay the routing of the step with this name."""
        with ExitStack() as stack:
            for block, forward in self._forwards.items():
                stack.enter_context(patch.object(block, "forward", forward))
            if self._forwards:
                stack.enter_context(patch.object(self.target, "on_layout", partial(self._expect, step)))
            yield

    def _expect(self, step: str, layout: Layout, ids: NDArray[np.int64]) -> None:
        """A pass without gradients, such as a reference model's, has choices of its own."""
        prefix = f"{step}/{'training' if torch.is_grad_enabled() else 'reference'}"
        self._latest = batch = _Batch(layout.size, {})
        for sequence in layout.sequences:
            digest = hashlib.sha256(ids.take(sequence).astype(np.int64).tobytes()).hexdigest()[:16]
            batch.sequences.setdefault(f"{prefix}/{digest}", []).append(sequence)
        if torch.is_grad_enabled():
            self._latest_with_gradient = batch

    def _forward(self, name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        in_backward = torch._C._current_graph_task_id() != -1
        batch = self._latest_with_gradient if in_backward else self._latest
        with _OnTopk(partial(self._choose, batch, name)) if batch else nullcontext():
            return forward(*args, **kwargs)

    def _choose(self, batch: _Batch, name: str, call: int, scores: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
        if len(own) != batch.size:  # a patch has padded or unpadded its input
            return own
        chosen = own.cpu().numpy().copy()
        for sequence, places in batch.sequences.items():
            key = f"{sequence}/{name}/{call}"
            if self.recording:
                self.choices[key] = chosen[places[0]].astype(np.int16)
            elif key in self.choices and self.choices[key].shape[1] == own.shape[1]:
                chosen[np.stack(places)] = self.choices[key]
        if self.recording:
            return own
        theirs = torch.from_numpy(chosen).to(own).clamp(max=scores.shape[1] - 1)
        scores = scores.detach().float()
        shortfall = (scores.gather(1, own) - scores.gather(1, theirs)).sum(1)
        return torch.where((shortfall <= self.tie * (scores.amax(1) - scores.amin(1)))[:, None], theirs, own)


class _OnTopk(TorchFunctionMode):
    def __init__(self, choose: Callable[[int, torch.Tensor, torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.choose = choose
        self.calls = 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, torch.Tensor.topk) or not args or args[0].ndim != 2:
            return result
        self.calls += 1
        indices = self.choose(self.calls, args[0], result.indices)
        return torch.return_types.topk((args[0].gather(1, indices), indices))

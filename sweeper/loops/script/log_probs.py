"""Giving a loss the log-probabilities of another run of the same step, for the sequence-level losses of TRL's trainers.

DPO sums thousands of them, and weighs each pair by a sigmoid of that sum. So rounding rescales a step's few pairs at
random: in 16 bits by as much as the whole gradient's error, and in fp32 by more than the logic check allows. With the
same values, both runs round their sums alike. Gradients still flow through the run's own.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from sweeper.records import Vector

ROUNDING = 3e-5  # of a sequence's log-probabilities in fp32, relative to their norm; 36 layers give about 1e-6


@contextmanager
def replaying(models: list[Any], given: Iterable[Vector] = (), exact: bool = False) -> Iterator[list[Vector]]:
    """Replace each forward pass's values with the next of `given`. Yields a growing list of the passes' own.

    With `exact`, a sequence keeps its own unless they differ by rounding alone, so a fault still moves the loss.
    """
    seen: list[Vector] = []
    waiting = iter(given)

    def on_output(module: Any, args: Any, output: Any) -> None:
        own = getattr(output, "log_probs", None)
        if not isinstance(own, Tensor):
            return
        values = own.detach()
        recorded = next(waiting, None)
        seen.append(values.float().contiguous().cpu().numpy())
        if recorded is not None and recorded.shape == own.shape:
            theirs = torch.from_numpy(recorded).to(own)
            replayed = theirs.where(_is_rounding(values, theirs), values) if exact else theirs
            output.log_probs = replayed + (own - values)

    with ExitStack() as stack:
        for model in models:
            stack.enter_context(model.register_forward_hook(on_output))
        yield seen


def _is_rounding(own: Tensor, theirs: Tensor) -> Tensor:
    """Whether each sequence's values differ by rounding alone.

    Rounding errors cancel in their sum, which a bias too small to see in any token does not.
    """
    errors = own - theirs
    limit = ROUNDING * theirs.norm(dim=-1, keepdim=True)
    return (errors.norm(dim=-1, keepdim=True) <= limit) & (errors.sum(-1, keepdim=True).abs() <= limit)

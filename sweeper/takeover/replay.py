"""Replaying the reference's log-probabilities in 16-bit cells, for the sequence-level losses of TRL's trainers.

DPO sums thousands of them, and weighs each pair by a sigmoid of that sum. So rounding rescales a step's few pairs at
random, and an honest cell's gradient error can be twice the yardstick's by chance. Here the loss is given the
reference's values, while gradients flow through the cell's own, which are compared with the reference's one by one.
Twins replay nothing, so the logic check covers the true loss.
"""

from collections import ChainMap
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch

from sweeper.records import Vector
from sweeper.takeover import ranks


class LogProbs:
    def __init__(self, models: list[Any], reference: dict[str, Vector] | None = None) -> None:
        """Without the reference's values, it only records."""
        self.models, self.reference = models, reference
        self.steps: dict[str, list[Vector]] = {}  # by step: what each forward pass gave

    @contextmanager
    def of_step(self, step: str) -> Iterator[None]:
        self.steps[step] = []
        with ExitStack() as stack:
            for model in self.models:
                stack.enter_context(model.register_forward_hook(partial(self._on_output, step)))
            yield

    def recorded(self) -> dict[str, Vector]:
        """Of all ranks."""
        own = {_key(step, call): values for step, calls in self.steps.items() for call, values in enumerate(calls)}
        return dict(ChainMap(*ranks.gather(own)))

    def flat(self, step: str) -> Vector:
        calls = chain(*ranks.gather(self.steps.get(step, [])))
        return np.concatenate([np.zeros(0, np.float32), *(values.flatten() for values in calls)])

    def _on_output(self, step: str, module: Any, args: Any, output: Any) -> None:
        if not isinstance(own := getattr(output, "log_probs", None), torch.Tensor):
            return
        if self.reference:
            theirs = torch.from_numpy(self.reference[_key(step, len(self.steps[step]))]).to(own)
            output.log_probs = theirs + (own - own.detach())
        self.steps[step].append(own.detach().float().contiguous().cpu().numpy())


def _key(step: str, call: int) -> str:
    return f"{step}/{ranks.own()}/{call}"

"""The log-probabilities of a cell's checked steps, by step and rank. The reference records them for the other cells."""

from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, count, takewhile
from typing import Any

import numpy as np

from sweeper.loops.script.log_probs import replaying
from sweeper.records import Vector
from sweeper.runtime import ranks


@dataclass
class LogProbs:
    models: list[Any]
    reference: dict[str, Vector] = field(default_factory=dict)
    exact: bool = False  # whether this cell computes in fp32
    steps: dict[str, list[Vector]] = field(default_factory=dict)  # by step: what each forward pass gave

    @contextmanager
    def of_step(self, step: str) -> Iterator[None]:
        keys = takewhile(self.reference.__contains__, (_key(step, call) for call in count()))
        with replaying(self.models, [self.reference[key] for key in keys], self.exact) as self.steps[step]:
            yield

    def recorded(self) -> dict[str, Vector]:
        """The log-probabilities that all ranks have recorded."""
        own = {_key(step, call): values for step, calls in self.steps.items() for call, values in enumerate(calls)}
        return dict(ChainMap(*ranks.gather(own)))

    def flat(self, step: str) -> Vector:
        calls = chain(*ranks.gather(self.steps.get(step, [])))
        return np.concatenate([np.zeros(0, np.float32), *(values.flatten() for values in calls)])


def _key(step: str, call: int) -> str:
    return f"{step}/{ranks.own()}/{call}"

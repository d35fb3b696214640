"""Ways to put one step's examples into micro-batches. Each leaves the step's mean gradient as it is.

So the reference computes a step once, and a cell can be checked on it in all the shapes that a long run will meet.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sweeper.records import Example
from sweeper.worker.training import DummyBatch, MicroBatch, Training

Arrangement = Callable[[Training, list[Any]], list[MicroBatch]]


def fastest(training: Training, examples: list[Any]) -> list[MicroBatch]:
    """The split that training uses."""
    return training.split(examples)


def fewest(training: Training, examples: list[Any]) -> list[MicroBatch]:
    """As few micro-batches as the budget allows, so that lengths mix."""
    return training.split(examples, fill=True)


def repeated(tokens: int, training: Training, examples: list[Any]) -> list[MicroBatch]:
    """Copies of the examples, until one more example would not fit in a micro-batch of this many tokens."""
    return fewest(training, examples * training.applied.copies_to_fill(examples, tokens))


def accumulated(count: int, training: Training, examples: list[Any]) -> list[MicroBatch]:
    """At least `count` micro-batches per process, of unequal sizes."""
    copies = math.ceil((count + 1) * training.applied.setup.parallel.processes / len(examples))
    batches = fewest(training, examples * copies)
    if isinstance(batches[0], DummyBatch):
        return batches
    mine = [example for batch in batches for example in batch]
    alone, rest = mine[: count - 1], mine[count - 1 :]
    return [[example] for example in alone] + training.applied.split(rest, fill=True)


def topped_up(tokens: int, longest: int, training: Training, examples: list[Any]) -> list[MicroBatch]:
    """The first micro-batch is filled from the front with unlabelled examples, of at most `longest` tokens.

    The real examples then reach the last position of a packed row, or the last row of a padded batch.
    """
    applied, (first, *others) = training.applied, fewest(training, examples)
    room = min(applied.budget, tokens)
    gap = room - applied.tokens(first)
    if gap <= 0 or not applied.causal_lm or applied.setup.batching.name == "fixed" or isinstance(first, DummyBatch):
        return [first, *others]
    if applied.setup.packed:
        lengths = [min(longest, gap - start) for start in range(0, gap, longest)]
    else:
        rows = room // len(first[0])
        lengths = [min(longest, room // rows)] * (rows - len(first))
    fillers = [Example(np.resize(first[0].ids, length), np.zeros(length, np.bool_)) for length in lengths]
    return [fillers + first[::-1], *others]

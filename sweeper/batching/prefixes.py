"""Finding the beginnings that sequences have in common. Together they form a tree, whose nodes are computed once."""

from bisect import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sweeper.records import Example

# A branch gathers the keys of its whole example, and the backward pass keeps them: so many per token of budget.
KEYS_PER_TOKEN = 6

Tokens = NDArray[Any]  # one value or one row for each token: all that decides what is computed for it


def paths(sequences: Sequence[Tokens]) -> list[NDArray[np.int64]]:
    """The nodes of each sequence. Those that no earlier one has are numbered as they come."""
    found: list[NDArray[np.int64]] = []
    ordered: list[tuple[bytes, int]] = []  # the sequences so far; the most alike are neighbours
    nodes = 0
    for index, sequence in enumerate(sequences):
        entry = sequence.astype(np.int64).tobytes(), index
        place = bisect(ordered, entry)
        shared = np.zeros(0, np.int64)
        for _, other in ordered[max(0, place - 1) : place + 1]:
            shared = max(shared, found[other][: common_length(sequence, sequences[other])], key=len)
        ordered.insert(place, entry)
        own = len(sequence) - len(shared)
        found.append(np.concatenate([shared, np.arange(nodes, nodes + own)]))
        nodes += own
    return found


def common_length(one: Tokens, other: Tokens) -> int:
    length = min(len(one), len(other))
    differs = (one[:length] != other[:length]).reshape(length, -1).any(1)
    return int(differs.argmax()) if differs.any() else length


def computed_tokens(sequences: Sequence[Tokens]) -> int:
    return max(int(path[-1]) for path in paths(sequences)) + 1


def gain(groups: Sequence[Sequence[Tokens]]) -> float:
    """The tokens over those that are computed, if each of these groups of sequences is one micro-batch."""
    groups = [kept for group in groups if (kept := [sequence for sequence in group if len(sequence)])]
    tokens = sum(len(sequence) for group in groups for sequence in group)
    return tokens / sum(map(computed_tokens, groups)) if groups else 1


def split(examples: list[Example], budget: int) -> list[list[Example]]:
    """Few, even micro-batches that each compute at most `budget` tokens. Examples that are alike stay together.

    An example over the budget goes alone.
    """
    ordered = sorted(examples, key=lambda example: example.ids.astype(np.int64).tobytes())
    shared = [common_length(ordered[index - 1].ids, each.ids) for index, each in enumerate(ordered)]

    def cut(most: int) -> list[list[Example]]:
        batches: list[list[Example]] = []
        computed = keys = 0
        for example, common in zip(ordered, shared, strict=True):
            computed += len(example) - common
            keys += len(example)
            if not batches or computed > most or keys > KEYS_PER_TOKEN * budget:
                batches.append([])
                computed = keys = len(example)
            batches[-1].append(example)
        return batches

    count = len(cut(budget))
    least = bisect(range(budget), False, key=lambda most: len(cut(most)) <= count) if count > 1 else budget
    return [sorted(batch, key=len, reverse=True) for batch in cut(least)]

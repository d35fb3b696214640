"""budget: splitting a step into micro-batches of a limited number of tokens."""

import math
from collections.abc import Callable, Sized
from typing import TypeVar

T = TypeVar("T", bound=Sized)

MAX_OVERHEAD = 512  # what one more micro-batch is taken to cost, in tokens


def padded_tokens(batch: list[T]) -> int:
    return len(batch) * max(map(len, batch))


def split_padded(examples: list[T], budget: int, busy: int = 0) -> list[list[T]]:
    """Group by length, for the least padding plus overhead. An example over the budget goes alone.

    A micro-batch of fewer than `busy` tokens takes as long as one of that many, since the GPU waits for Python.
    """
    overhead = min(MAX_OVERHEAD, budget // 8)
    ordered = sorted(examples, key=len, reverse=True)
    # best[i] is the cost of ordered[i:], and the number of rows in its first micro-batch.
    best = [(0, 0)] * (len(ordered) + 1)
    for i in reversed(range(len(ordered))):
        width = len(ordered[i])
        most = min(len(ordered) - i, max(1, budget // width))
        best[i] = min((max(busy, rows * width) + overhead + best[i + rows][0], rows) for rows in range(1, most + 1))
    batches, start = [], 0
    while rows := best[start][1]:
        batches.append(ordered[start : start + rows])
        start += rows
    return batches


def split_packed(examples: list[T], budget: int) -> list[list[T]]:
    """As few micro-batches as fit, filled evenly, each with its longest example first."""
    batches = [[example] for example in examples if len(example) > budget]
    rest = [example for example in examples if len(example) <= budget]
    for bins in range(math.ceil(sum(map(len, rest)) / budget), len(rest) + 1):
        dealt = deal(rest, bins)
        if all(sum(map(len, batch)) <= budget for batch in dealt):
            return batches + dealt
    raise AssertionError("one example a micro-batch always fits")


def split_brimful(examples: list[T], budget: int, tokens: Callable[[list[T]], int]) -> list[list[T]]:
    """In the order given, so that lengths mix, and each as full as the budget allows, whatever that wastes."""
    batches: list[list[T]] = []
    for example in examples:
        if batches and tokens([*batches[-1], example]) <= budget:
            batches[-1].append(example)
        else:
            batches.append([example])
    return [sorted(batch, key=len, reverse=True) for batch in batches]


def split_fixed(examples: list[T], size: int) -> list[list[T]]:
    ordered = sorted(examples, key=len, reverse=True)
    return [ordered[start : start + size] for start in range(0, len(ordered), size)]


def deal(examples: list[T], hands: int) -> list[list[T]]:
    """The longest first, each to the hand that holds the fewest tokens."""
    dealt: list[list[T]] = [[] for _ in range(hands)]
    loads = [0] * hands
    for example in sorted(examples, key=len, reverse=True):
        lightest = loads.index(min(loads))
        dealt[lightest].append(example)
        loads[lightest] += len(example)
    return dealt


def heaviest_padded(lengths: list[T], room: int) -> list[list[T]]:
    """The micro-batches that need most memory: the longest example, and the fullest of the long ones.

    `lengths` ascend. A shorter row stands in for the last, since a user's code may treat padding apart.
    """

    def fill(index: int) -> list[T]:
        rows = room // len(lengths[index])
        return [lengths[index]] * max(1, rows - 1) + [lengths[max(0, index - 1)]] * (rows > 1)

    batches = [fill(index) for index in range(len(lengths))]
    fitting = [batch for batch in batches if padded_tokens(batch) <= room]
    fullest = max(map(padded_tokens, fitting), default=0)
    # Among those within 1% of the fullest, long rows cost most in attention and in the loss.
    return batches[-1:] + [batch for batch in fitting if padded_tokens(batch) >= 0.99 * fullest][-1:]


def heaviest_packed(lengths: list[T], room: int) -> list[list[T]]:
    """A row filled to the brim with the longest examples that fit, and the longest example if it does not."""
    alone = [[example] for example in lengths[-1:] if len(example) > room]
    row: list[T] = []
    for example in reversed(lengths):
        row += [example] * (room // len(example))
        room %= len(example)
    return alone + ([row] if row else [])

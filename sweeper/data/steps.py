"""Groups examples into the steps that every cell trains on."""

import math
from collections.abc import Iterator
from itertools import chain, cycle
from typing import TypeVar

from sweeper.records import Example, Item, Steps

T = TypeVar("T", Example, Item)

LATER_SHARE = 8  # the later checked step is this many times smaller: it only has to expose stale state
LENGTH_RESOLUTION = 1.02  # the worst micro-batch is then found to within 2% of its tokens


def make_steps(shuffled: list[T], extra: list[T], step_tokens: int, timed_steps: int) -> Steps:
    """Build the checked and timed steps. `extra` holds long examples outside the random sample; they are not timed."""
    everything = sorted(shuffled + extra, key=lambda example: (len(example), example.labels))
    longest = everything[-1]
    others = [example for example in shuffled if example is not longest] or shuffled
    # Even if the longest example fills a step alone, others are added, so that padding is checked too.
    check = next(_cut(chain([longest], cycle(others)), step_tokens, at_least=3))
    # One of each length, so that a micro-batch of them has padding.
    unequal = list({len(example): example for example in shuffled}.values())
    short = [example for example in unequal if len(example) <= step_tokens // LATER_SHARE]
    short = short if len(short) > 1 else sorted(unequal, key=len)[:3]
    later = next(_cut(cycle(short), step_tokens // LATER_SHARE, at_least=3))
    steps = _cut(cycle(shuffled), step_tokens, at_least=1)
    by_length = {int(math.log(len(example), LENGTH_RESOLUTION)): example for example in everything}
    return Steps(check, later, [next(steps) for _ in range(timed_steps)], list(by_length.values()))


def _cut(examples: Iterator[T], step_tokens: int, at_least: int) -> Iterator[list[T]]:
    """Yield steps, each ending at the boundary between examples that is nearest to `step_tokens`."""
    step: list[T] = []
    tokens = 0
    for example in examples:
        if len(step) >= at_least and tokens + len(example) / 2 > step_tokens:
            yield step
            step = []
            tokens = 0
        step.append(example)
        tokens += len(example)

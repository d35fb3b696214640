"""Groups examples into the steps that every cell trains on."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, chain, cycle, islice
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from sweeper.records import Example, Item, Steps

T = TypeVar("T", Example, Item)

LEAST_CHECKED = 3  # examples
# The first steps, among which typical ones are chosen. Grouping by length sorts so many at a time, the longest first.
CHOICE_STEPS = 50
LATER_SHARE = 8  # the later checked step is this many times smaller: it only has to expose stale state
LENGTH_RESOLUTION = 1.02  # the worst micro-batch is then found to within 2% of its tokens


def make_steps(shuffled: list[T], extra: list[T], step_tokens: int, timed_steps: int) -> Steps:
    """Build the checked and timed steps. `extra` holds long examples outside the random sample; they are not timed."""
    everything = sorted(shuffled + extra, key=lambda example: (len(example), example.labels))
    longest = everything[-1]
    others = [example for example in shuffled if example is not longest] or shuffled
    # Even if the longest example fills a step alone, others are added, so that padding is checked too.
    check = next(_cut(chain([longest], cycle(others)), step_tokens, at_least=LEAST_CHECKED))
    # One of each length, so that a micro-batch of them has padding.
    unequal = list({len(example): example for example in shuffled}.values())
    short = [example for example in unequal if len(example) <= step_tokens // LATER_SHARE]
    short = short if len(short) > 1 else sorted(unequal, key=len)[:3]
    later = next(_cut(cycle(short), step_tokens // LATER_SHARE, at_least=LEAST_CHECKED))
    steps = _cut(cycle(shuffled), step_tokens, at_least=1)
    by_length = {int(math.log(len(example), LENGTH_RESOLUTION)): example for example in everything}
    return Steps(check, later, [next(steps) for _ in range(timed_steps)], list(by_length.values()))


def halved(steps: Steps, shuffled: list[T], step_tokens: int) -> Steps:
    """Half as much to check and to time, for a search whose steps take seconds.

    The checked step keeps its longest example, and just over half of its tokens, so that a budget of half a step still
    splits it. Fewer timed steps must be more typical.
    """
    totals = accumulate(map(len, steps.check))
    check = steps.check[: max(LEAST_CHECKED, 1 + sum(total <= step_tokens / 2 for total in totals))]
    choices = list(islice(_cut(cycle(shuffled), step_tokens, at_least=1), CHOICE_STEPS))
    work = [[len(step), sum(map(len, step)), sum(len(example) ** 2 for example in step)] for step in choices]
    timed = [choices[index] for index in most_typical(work, math.ceil(len(steps.timed) / 2))]
    return replace(steps, check=check, timed=timed)


def most_typical(work: ArrayLike, wanted: int) -> list[int]:
    """The indices of the steps that are together most like the mean step. `work` has a row of measures for each.

    A few steps taken at random can be a quarter slower per token than the run, if its lengths vary much.
    """
    measures = np.asarray(work, float)
    deviations = measures / measures.mean(axis=0) - 1
    chosen: list[int] = []
    for _ in range(min(wanted, len(measures))):
        misfits = np.linalg.norm(deviations[chosen].sum(axis=0) + deviations, axis=1)
        misfits[chosen] = np.inf
        chosen.append(int(misfits.argmin()))
    return sorted(chosen)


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

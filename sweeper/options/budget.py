"""budget: the number of tokens in a micro-batch, and splitting a step's examples to keep to it."""

import math
import os
from collections.abc import Callable, Sized
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, TypeVar

from sweeper.config import Count
from sweeper.options.base import Change, Context, Depth, Destination, Export, Option, Target
from sweeper.options.target import noop
from sweeper.options.view import SetupView

CPU_BUDGET = 512
GPU_BUDGETS = (16_384, 8_192, 4_096, 2_048)
LOSS_GB = 5  # a chunk of logits and their gradient, at the largest vocabularies
T = TypeVar("T", bound=Sized)
ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # in torch's order

MAX_OVERHEAD = 512  # the assumed cost of one more micro-batch, in tokens

_expanding = 0  # the applied setups that want expandable segments; one on trial may end before an earlier one


@dataclass
class Budget(Option):
    named_by = "tokens"
    export_covers = ("tokens",)
    depth = Depth.step

    tokens: Count | None = None  # padding included

    @property
    def name(self) -> str:
        if self.tokens is None:
            return "auto"
        return str(self.tokens) if self.tokens % 1024 else f"{self.tokens // 1024}k"

    @property
    def loss_chunk(self) -> int:
        """The positions whose logits exist at once. A small budget halves them at most, since less would be slow."""
        return min(Target.loss_chunk, max(self.tokens or 0, Target.loss_chunk // 2))

    def resolve(self, context: Context) -> Self:
        return replace(self, tokens=self.tokens or _largest_that_fits(context))

    def shrunk(self, factor: int) -> Self:
        return replace(self, tokens=self.tokens and max(1, self.tokens // factor))

    def as_run(self, setup: SetupView, step_tokens: int, longest: int) -> Self:
        enough = step_tokens if setup.packed else max(step_tokens, 8 * MAX_OVERHEAD)  # see `split_padded`
        return replace(self, tokens=min(setup.budget_tokens, enough))

    def export(self, to: Destination) -> Export:
        gap = "It has no token budget, so a batch size is written at which the longest example keeps to it."
        return Export(gap=None if to.setup.batching.name == "fixed" else gap)

    def install(self, target: Target, change: Change) -> None:
        assert self.tokens, "planning fills in the budget"
        target.budget = self.tokens
        target.loss_chunk = min(target.loss_chunk, self.loss_chunk)
        change.on_undo(expand_segments(target.device))


def expand_segments(device: Any) -> Callable[[], None]:
    """Let CUDA's allocator grow its segments, unless the user has chosen otherwise. Returns the undo.

    Micro-batches differ in size, and in fixed segments that strands a quarter of the memory within a few steps.
    """
    import torch

    from sweeper.kernels import card

    settings = next((os.environ[name] for name in ALLOCATOR_VARIABLES if name in os.environ), "")
    is_chosen = "expandable_segments" in settings or "backend" in settings
    if device.type != "cuda" or is_chosen or not card.has_virtual_memory(device):
        return noop
    others = f"{settings}," if settings else ""

    def count(difference: int) -> None:
        global _expanding
        _expanding += difference
        torch._C._accelerator_setAllocatorSettings(f"{others}expandable_segments:{_expanding > 0}")

    count(1)
    return partial(count, -1)


def _largest_that_fits(context: Context) -> int:
    """The largest budget at which the baseline should fit, by a rough estimate."""
    model = context.model
    memory_gb = context.machine.memory_gb
    if not context.on_gpu:
        return CPU_BUDGET
    if memory_gb is None:
        return GPU_BUDGETS[0]
    # Each layer's input is kept, and one layer's activations are about a hundred times as large.
    token_bytes = 2 * model.hidden * (model.layers + 100)
    room = (0.9 * memory_gb - LOSS_GB - context.setup.parallel.resolve(context).state_gb(context)) * 1e9
    return next((budget for budget in GPU_BUDGETS if budget * token_bytes <= room), GPU_BUDGETS[-1])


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
    batches = []
    start = 0
    while rows := best[start][1]:
        batches.append(ordered[start : start + rows])
        start += rows
    return batches


def split_packed(examples: list[T], budget: int) -> list[list[T]]:
    """Split the examples into as few micro-batches as fit, filled evenly, each with its longest example first."""
    batches = [[example] for example in examples if len(example) > budget]
    rest = [example for example in examples if len(example) <= budget]
    for bins in range(math.ceil(sum(map(len, rest)) / budget), len(rest) + 1):
        groups = balance(rest, bins)
        if all(sum(map(len, batch)) <= budget for batch in groups):
            return batches + groups
    raise AssertionError("one example per micro-batch always fits")


def split_full(examples: list[T], budget: int, tokens: Callable[[list[T]], int]) -> list[list[T]]:
    """Fill each micro-batch to the budget, in the order given, so that lengths mix however much padding that takes."""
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


def balance(examples: list[T], count: int) -> list[list[T]]:
    """Split into `count` groups of nearly equal tokens: longest first, each to the lightest group."""
    groups: list[list[T]] = [[] for _ in range(count)]
    loads = [0] * count
    for example in sorted(examples, key=len, reverse=True):
        lightest = loads.index(min(loads))
        groups[lightest].append(example)
        loads[lightest] += len(example)
    return groups


def heaviest_padded(lengths: list[T], room: int) -> list[list[T]]:
    """The micro-batches that need most memory: the longest example, and the fullest of the long ones.

    `lengths` is sorted. The last row is a shorter one, since a user's code may take another path for padding.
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
    """A full row of the longest examples that fit, and the longest example alone if it does not fit."""
    alone = [[example] for example in lengths[-1:] if len(example) > room]
    row: list[T] = []
    for example in reversed(lengths):
        row += [example] * (room // len(example))
        room %= len(example)
    return alone + ([row] if row else [])

"""Draws a random sample of rows and keeps the longest ones, in one pass and in bounded memory."""

import heapq
import random
from collections.abc import Iterable, Sized
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T", bound=Sized)

MAX_ROWS = 20_000
MAX_CHARACTERS = 8_000_000  # about sixty steps of 32,768 tokens
LONGEST = 64  # characters only approximate tokens, so keep more than one
MAX_LONG_CHARACTERS = 32_000_000  # bounds the memory when many rows are near the line limit


@dataclass
class Sample(Generic[T]):
    shuffled: list[T]  # a uniform sample
    longest: list[T]  # the longest rows that the sample missed
    total: int


def sample(rows: Iterable[T], seed: int) -> Sample[T]:
    draw = random.Random(seed).random
    kept: list[tuple[float, int, T]] = []
    longest: list[tuple[int, int, T]] = []
    total = 0
    characters = 0
    long_characters = 0
    threshold = 0.0
    for total, row in enumerate(rows, start=1):
        heapq.heappush(longest, (size := len(row), total, row))
        long_characters += size
        while len(longest) > LONGEST or (long_characters > MAX_LONG_CHARACTERS and len(longest) > 1):
            long_characters -= heapq.heappop(longest)[0]
        # The threshold never falls. Otherwise short rows would fill the room left by long ones and bias the sample.
        priority = draw()
        if priority >= threshold:
            heapq.heappush(kept, (priority, total, row))
            characters += size
            while len(kept) > MAX_ROWS or (characters > MAX_CHARACTERS and len(kept) > 1):
                threshold, _, dropped = heapq.heappop(kept)
                characters -= len(dropped)
    numbers = {number for _, number, _ in kept}
    missed = [row for _, number, row in sorted(longest) if number not in numbers]
    return Sample([row for _, _, row in sorted(kept)], missed, total)

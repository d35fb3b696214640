"""Finding the longest examples of a trainer's data set, whose batch decides its peak memory."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import pyarrow
import pyarrow.compute
from torch.utils.data import IterableDataset

from sweeper.loops.script.batches import Batch

SCAN_S = 60  # for a data set whose rows have to be read one by one
CANDIDATES = 32  # per column: the largest rows, which are then collated to see their true size

Sizes = dict[str, Any]  # by column: each row's size


@dataclass
class Longest:
    rows: list[int]  # enough for one batch, the longest first; and if that has no padding, one more that brings some
    batch: Batch
    scanned: int | None  # the rows that were read, if there was no time for all


def find_longest(loader: Any, most_rows: int) -> Longest:
    """A stream may have no end, so only its first `most_rows` are read."""
    sizes = _arrow_sizes(loader.dataset)
    scanned = None
    if not sizes:
        sizes, scanned = _sizes_by_reading(loader.dataset, most_rows)
    count = _batch_size(loader)
    columns = [*sizes.values(), sum(sizes.values())]
    candidates = {int(row) for each in columns for row in np.argsort(-each, kind="stable")[: max(count, CANDIDATES)]}
    rows = read_rows(loader.dataset, candidates | {int(np.argmin(columns[-1]))})

    def batch_of(indices: list[int]) -> Batch:
        return Batch.of(loader.collate_fn([rows[index] for index in indices]))

    # Each row is collated with itself, since some collators need two.
    ranked = sorted(rows, key=lambda index: batch_of([index] * 2).size, reverse=True)
    longest = ranked[:count]
    batch = batch_of(ranked[:count])
    # Rows that were cut to one length need no attention mask, whose size is the square of their length.
    others = () if batch.has_padding else ranked[count:]
    shorter = (index for index in others if batch_of([*longest[1:], index]).has_padding)
    return Longest([*longest, *islice(shorter, 1)], batch, scanned)


def longest_batches(loader: Any, indices: list[int]) -> list[Batch]:
    """The one or two batches that `Longest.rows` stands for."""
    found = read_rows(loader.dataset, indices)
    count = _batch_size(loader)
    rows = [found[index] for index in indices]
    return [Batch.of(loader.collate_fn(rows[start : start + count])) for start in range(1 + (len(rows) > count))]


def read_rows(dataset: Any, indices: Collection[int]) -> dict[int, Any]:
    if isinstance(dataset, IterableDataset):
        return {index: row for index, row in enumerate(islice(dataset, max(indices) + 1)) if index in indices}
    return {index: dataset[index] for index in sorted(indices)}


def _batch_size(loader: Any) -> int:
    """One, for a sampler that fills batches by their tokens."""
    return getattr(loader.batch_sampler, "batch_size", None) or loader.batch_size or 1


def _arrow_sizes(dataset: Any) -> Sizes | None:
    """The lengths in a `datasets.Dataset`, without making a Python object of any row. None if they may mislead."""
    if (
        not hasattr(dataset, "with_format")
        or isinstance(dataset, IterableDataset)
        or dataset.format["type"] == "custom"
    ):
        return None
    parts = defaultdict(list)
    types = pyarrow.types
    for table in dataset.with_format("arrow").iter(10_000):
        for name, column in zip(table.column_names, table.columns, strict=True):
            is_list = types.is_list(column.type) or types.is_large_list(column.type)
            if is_list and types.is_primitive(column.type.value_type):
                parts[name].append(pyarrow.compute.list_value_length(column).fill_null(0).to_numpy())
            elif types.is_string(column.type) or types.is_large_string(column.type):
                parts[name].append(pyarrow.compute.binary_length(column).fill_null(0).to_numpy())
            elif not types.is_primitive(column.type):  # such as an image, or a conversation
                return None
    return {name: np.concatenate(each).astype(np.int64) for name, each in parts.items()}


def _sizes_by_reading(dataset: Any, most_rows: int) -> tuple[Sizes, int | None]:
    streamed = isinstance(dataset, IterableDataset)
    rows: Iterator[Any] = islice(dataset, most_rows) if streamed else map(dataset.__getitem__, range(len(dataset)))
    found = []
    deadline = time.monotonic() + SCAN_S
    scanned = None
    for row in rows:
        found.append({key: _size(value) for key, value in (row.items() if isinstance(row, Mapping) else [("", row)])})
        if time.monotonic() > deadline:
            scanned = len(found)
            break
    return {key: np.array([row.get(key, 0) for row in found]) for key in set().union(*found)}, scanned


def _size(value: Any) -> int:
    """The tokens, characters or pixels in a value."""
    if isinstance(value, Mapping):
        return sum(map(_size, value.values()))
    if isinstance(value, list | tuple):
        return len(value) if value and isinstance(value[0], int | float) else sum(map(_size, value))
    if isinstance(value, str | bytes):
        return len(value)
    return int(np.prod(getattr(value, "shape", None) or getattr(value, "size", 1)))  # an image's size is two numbers

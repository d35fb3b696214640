"""The batches that decide a script's peak memory."""

import pytest
from datasets import Dataset
from jobs import padded
from torch.utils.data import DataLoader
from transformers import DataCollatorWithFlattening

from sweeper.loops.script.longest import find_longest, longest_batches

CUT = [50] * 40 + [20, 9]  # more rows at the limit than are looked at closely


def truncating(rows):
    return padded([{key: ids[:30] for key, ids in row.items()} for row in rows])


@pytest.mark.parametrize("container", [list, Dataset.from_list])
@pytest.mark.parametrize(
    ("lengths", "size", "collator", "expected"),
    [
        ([9, 50, 20, 40], 2, padded, [[50, 40]]),
        ([9, 50, 20, 50], 2, padded, [[50, 50], [50, 20]]),
        (CUT, 3, padded, [[50, 50, 50], [50, 50, 9]]),
        ([9, 50, 20, 40], 2, truncating, [[30, 30], [30, 20]]),
        (CUT, 1, padded, [[50]]),
        ([50] * 5, 2, padded, [[50, 50]]),
        ([50], 2, padded, [[50]]),
        (CUT, 2, DataCollatorWithFlattening(), [[100]]),
    ],
)
def test_the_longest_examples_are_also_run_with_padding(container, lengths, size, collator, expected):
    rows = container([{"input_ids": [9] * length, "labels": [9] * length} for length in lengths])
    loader = DataLoader(rows, batch_size=size, collate_fn=collator)
    batches = longest_batches(loader, find_longest(loader, len(rows)).rows)
    assert [batch.lengths for batch in batches] == expected

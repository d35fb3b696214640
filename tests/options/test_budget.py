"""Splitting a step into micro-batches within a token budget."""

from hypothesis import given
from hypothesis import strategies as st
from probes import example

from sweeper.options import budget


@given(st.lists(st.integers(2, 3000), min_size=1, max_size=60), st.integers(1, 5000))
def test_a_split_keeps_every_example_and_the_budget(lengths, tokens):
    batches = budget.split_padded([range(length) for length in lengths], tokens)
    assert sorted(len(item) for batch in batches for item in batch) == sorted(lengths)
    assert all(len(batch) == 1 or len(batch) * max(map(len, batch)) <= tokens for batch in batches)


def test_a_split_groups_by_length():
    batches = budget.split_padded([range(length) for length in (100, 4000, 110, 3900, 90)], 16384)
    assert [[len(item) for item in batch] for batch in batches] == [[4000, 3900], [110, 100, 90]]


def test_the_memory_probe_finds_the_largest_batch_that_escapes_checkpointing(lab):
    training, _ = lab.build("checkpointing=above", "checkpointing.threshold=200", "budget=600")
    batches = training.applied.worst_batches([example(n) for n in (30, 100, 150, 290, 700)], step_tokens=1000)
    assert {(len(batch), len(batch[0])) for batch in batches} == {(1, 700), (4, 150), (1, 150), (2, 100)}


@given(st.lists(st.integers(2, 3000), min_size=1, max_size=60), st.integers(1, 5000))
def test_packing_keeps_every_example_and_the_budget(lengths, tokens):
    batches = budget.split_packed([range(length) for length in lengths], tokens)
    assert sorted(len(item) for batch in batches for item in batch) == sorted(lengths)
    assert all(len(batch) == 1 or 0 < sum(map(len, batch)) <= tokens for batch in batches)

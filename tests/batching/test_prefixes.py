import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from sweeper.batching import prefixes
from sweeper.batching.layout import Layout
from sweeper.kernels import varlen
from sweeper.kernels.gathering import gathered
from sweeper.records import Example

CPU = torch.device("cpu")
# Few kinds of token, so that there are forks at any depth, copies, and sequences that others begin with.
sequences = st.lists(
    st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=9).map(np.array), min_size=1, max_size=9
)


def beginnings(rows):
    return {tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)}


@given(sequences)
def test_each_distinct_beginning_is_one_node(rows):
    nodes = {}
    for row, path in zip(rows, prefixes.paths(rows), strict=True):
        for end, node in enumerate(path, 1):
            assert nodes.setdefault(tuple(row[:end]), node) == node
    assert sorted(nodes.values()) == list(range(len(beginnings(rows)))) == list(range(prefixes.computed_tokens(rows)))


def test_the_same_tokens_at_other_positions_share_nothing():
    layout = Layout.in_one_row([np.arange(4), np.arange(1, 5), np.arange(3)])
    row, _ = layout.without_padding(np.ones((11, 1), np.int64))
    assert row.positions.tolist() == [0, 1, 2, 3, 1, 2, 3, 4]


@given(sequences, st.integers(1, 20))
def test_a_split_has_each_example_once_and_keeps_to_the_budget(rows, budget):
    examples = list(map(Example.all_labelled, rows))
    batches = prefixes.split(examples, budget)
    assert sorted(id(example) for batch in batches for example in batch) == sorted(map(id, examples))
    for batch in (batch for batch in batches if len(batch) > 1):
        assert len(beginnings(example.ids for example in batch)) <= budget
        assert sum(map(len, batch)) <= prefixes.KEYS_PER_TOKEN * budget


def test_the_budget_counts_the_tokens_that_are_computed():
    examples = [Example.all_labelled(np.array([*range(50), *[100 + index] * 10])) for index in range(6)]
    assert [len(batch) for batch in prefixes.split(examples, 110)] == [6]
    assert [len(batch) for batch in prefixes.split(examples, 100)] == [3, 3]


@given(sequences, st.sampled_from([None, 1, 3]), st.sampled_from([None, 2.0]))
def test_attention_in_the_tree_is_that_of_each_sequence_alone(rows, window, cap):
    layout = Layout.of_paths(prefixes.paths(rows), [np.arange(len(row)) for row in rows])
    added, paths = layout.branches()
    torch.manual_seed(0)
    query, key, value = heads = [torch.randn(layout.size, count, 4, requires_grad=True) for count in (4, 2, 2)]
    upstream = torch.randn(len(layout.tokens), 4, 4)

    tree = varlen.Call(varlen.Bounds(added, CPU, paths), 0.5, window, cap, 0.0)
    shared = varlen.plain(tree, query, *(gathered(part, tree.bounds.keys.index) for part in (key, value)))[
        layout.tokens
    ]
    apart = varlen.Call(varlen.Bounds(layout.lengths, CPU), 0.5, window, cap, 0.0)
    alone = varlen.plain(apart, *(part[layout.tokens] for part in heads))
    torch.testing.assert_close(shared, alone)
    torch.testing.assert_close(*(torch.autograd.grad(each, heads, upstream) for each in (shared, alone)))


def test_the_gradients_of_many_copies_add_up_without_rounding():
    source = torch.ones(2, 1, dtype=torch.bfloat16, requires_grad=True)
    upstream = torch.tensor([[1.0]] * 1024 + [[torch.nan]], dtype=torch.bfloat16)
    gathered(source, torch.tensor([0] * 1024 + [2])).backward(upstream)
    assert source.grad.flatten().tolist() == [1024, 0]

from dataclasses import replace

import numpy as np
import torch
from forking import chats
from hypothesis import given
from hypothesis import strategies as st
from jobs import adapted, bare, installed, winner

from sweeper.batching.inputs import collate
from sweeper.kernels import varlen
from sweeper.options.graphs.buckets import SMALLEST_BUCKET, Pass, Row, SharedKeys, bucket, fillers, power_of_two
from sweeper.records import Example


def tightest_pass(row, forward=None):
    size = bucket(row.tokens)
    longest = min(size, max(SMALLEST_BUCKET, power_of_two(max(row.lengths))))
    return Pass(forward, list(row.per_token), row.constants, size, len(row.lengths) + fillers(size, longest), longest)


def test_buckets_are_few_and_add_little():
    sizes = {tokens: bucket(tokens) for tokens in range(1, 16_385)}
    assert len(set(sizes.values())) == 40
    assert all(0 <= size - tokens <= max(127, size // 8) and sizes[size] == size for tokens, size in sizes.items())


@given(st.lists(st.integers(1, 700), min_size=1, max_size=6), st.integers(1, 60))
def test_a_row_is_filled_to_its_end_with_sequences_that_the_pass_takes(lengths, copies):
    row = Row(lengths * copies, {"input_ids": torch.ones(1, sum(lengths) * copies)}, {})
    offsets, ids = (function := tightest_pass(row)).tensors(row)
    assert function.takes(row)
    assert not function.takes(Row([*row.lengths, 1], {}, {}))
    assert offsets.diff()[: len(row.lengths)].tolist() == row.lengths
    assert (len(offsets), offsets[-1], ids.shape) == (function.sequences + 1, function.size, (1, function.size))
    assert 0 <= offsets.diff().min() <= offsets.diff().max() <= function.longest


def test_fillers_leave_the_rows_outputs_as_they_are(monkeypatch):
    monkeypatch.setattr("sweeper.kernels.varlen.efficient", on_the_host)
    applied = installed(model := adapted(bare()), winner())
    examples = [Example.all_labelled(np.arange(start, start + 103)) for start in range(20)]
    inputs = collate(examples, applied).inputs | {"use_cache": False}
    function = tightest_pass(row := Row.of(inputs), model.get_decoder())
    tensors = function.tensors(row)
    assert tensors[0].diff()[len(examples) :].tolist() == [128, 116, 0]
    torch.testing.assert_close(function(tensors)[0][:, : row.tokens], model.get_decoder()(**inputs)[0])


def test_a_row_with_shared_prefixes_is_filled_too(monkeypatch):
    monkeypatch.setattr("sweeper.kernels.varlen.efficient", on_the_host)
    applied = installed(model := adapted(bare()), winner(prefix={"mode": "shared"}))
    examples = [Example.all_labelled(np.array(each["input_ids"])) for each in chats()]
    inputs = collate(examples, applied).inputs | {"use_cache": False}
    function = tightest_pass(row := Row.of(inputs), model.get_decoder())
    function.shared = SharedKeys(1, 1)
    assert not function.takes(row)
    function.shared = function.shared.grown_for(row)
    assert function.takes(row)
    torch.testing.assert_close(function(function.tensors(row))[0][:, : row.tokens], model.get_decoder()(**inputs)[0])


def on_the_host(call, *heads):
    """In place of the kernel that reads the bounds on a GPU."""
    lengths, key_lengths = (list(filter(None, each.diff().tolist())) for each in varlen.extent(call.bounds)[:2])
    bounds = varlen.Bounds(lengths, heads[0].device, list(map(np.arange, key_lengths)))
    return varlen.plain(replace(call, bounds=bounds), heads[0], *(part[: sum(key_lengths)] for part in heads[1:]))

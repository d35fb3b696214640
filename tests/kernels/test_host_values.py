"""The meta device stands for a GPU here: reading its tensors raises, where a GPU's would wait."""

import pytest
import torch

from sweeper.batching.examples import has_labels_on_padding
from sweeper.batching.merging import _Merged
from sweeper.batching.unpadding import layout_of
from sweeper.kernels.host_values import is_known, on_host, sent
from sweeper.loops.sizes import row_lengths, token_rows
from sweeper.shadow.calls import signature

META = torch.device("meta")


def batch(*rows):
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True)
    on_the_host = {"input_ids": ids, "attention_mask": ids.ne(0).long(), "labels": ids.where(ids != 0, -100)}
    return {key: sent(tensor, META) for key, tensor in on_the_host.items()}


def test_a_batch_that_was_sent_is_understood_without_reading_the_device():
    inputs = batch([5, 6, 7], [8, 9])
    assert inputs["input_ids"].is_meta
    assert row_lengths(inputs) == [3, 2]
    assert [row.tolist() for row in token_rows(inputs)] == [[5, 6, 7], [8, 9]]
    assert not has_labels_on_padding(inputs)
    assert (True, False) in signature(inputs, packs=True)


def test_so_are_merged_batches():
    merged = _Merged([batch([5, 6]), batch([7, 8, 9], [4])]).inputs
    assert merged["input_ids"].is_meta
    assert layout_of(merged).lengths == [2, 3, 1]


@pytest.mark.parametrize("write", [lambda ids: ids.add_(1), lambda ids: ids[:2].add_(1)])
def test_after_a_write_the_device_is_read(write):
    ids = sent(torch.tensor([1, 2]), torch.device("cpu"))
    write(ids)
    assert not is_known(ids)
    assert on_host(ids).tolist() == [2, 3]


def test_a_collator_may_use_its_tensor_again():
    buffer = torch.tensor([1, 2])
    ids = sent(buffer, META)
    buffer.zero_()
    assert on_host(ids).tolist() == [1, 2]

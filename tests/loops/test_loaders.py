import multiprocessing
import os
import threading
from contextlib import closing
from unittest.mock import Mock

import datasets
import pytest
import torch
from jobs import Job, token_rows, tokenizer, winner
from torch.utils.data import DataLoader, RandomSampler, Subset, TensorDataset
from transformers import DataCollatorForSeq2Seq
from trl import SFTConfig, SFTTrainer

from sweeper.loops import loaders

ROWS = 40


@pytest.fixture
def helping(monkeypatch):
    """Any loader counts as slow."""
    monkeypatch.setattr(loaders, "NOTICEABLE", 0)
    monkeypatch.setattr(loaders, "WORKERS_START_S", 0)
    monkeypatch.setattr(loaders, "HANDOVER_S", 0)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2})
    return lambda: loaders.Loaders(helps=True)


def two_epochs(data, meanwhile=lambda data, index: None):
    """The batches, and a number that is drawn after each."""
    torch.manual_seed(0)
    loader = DataLoader(data, 2, shuffle=True)
    seen = []
    for index, batch in enumerate(batch for _ in range(2) for batch in loader):
        seen.append((batch, torch.rand(())))
        meanwhile(data, index)
    return seen


def compare(helping, make, *meanwhile):
    expected = two_epochs(make(), *meanwhile)
    watching = helping()
    try:
        found = two_epochs(make(), *meanwhile)
    finally:
        watching.close()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    return " ".join(watching.notes())


def tensors():
    return TensorDataset(torch.arange(ROWS))


@pytest.mark.parametrize(
    "make",
    [
        tensors,
        lambda: Subset(tensors(), list(range(1, ROWS))),
        lambda: datasets.Dataset.from_dict({"value": list(range(ROWS))}).with_format("torch"),
    ],
)
def test_workers_give_the_same_batches_and_leave_the_generator_alone(helping, make):
    assert "was given 2 workers" in compare(helping, make)


def test_data_that_the_script_changes_is_not_taken_from_their_copy(helping):
    def change(data, index):
        if index in (10, 25):
            data.tensors[0].add_(100)

    assert "was given 2 workers" in compare(helping, tensors, change)


def test_a_data_set_of_the_users_own_gets_none(helping):
    class Counting(TensorDataset):
        def __getitem__(self, index):
            self.tensors[0].add_(1)
            return super().__getitem__(index)

    assert "Counting` may hold state" in compare(helping, lambda: Counting(torch.arange(ROWS)))


@pytest.mark.parametrize(("replacement", "note"), [(False, "was given 2 workers"), (True, "`Generator` may hold")])
def test_a_generator_that_the_script_shares_with_its_sampler_gives_the_same_numbers(helping, replacement, note):
    def numbers():
        generator = torch.Generator().manual_seed(0)
        data = TensorDataset(torch.arange(2 * ROWS + 1))
        loader = DataLoader(data, 2, sampler=RandomSampler(data, replacement, generator=generator))
        return [(batch, torch.rand((), generator=generator)) for _ in range(2) for batch in loader]

    expected = numbers()
    with closing(helping()) as watching:
        torch.testing.assert_close(numbers(), expected, rtol=0, atol=0)
    assert note in watching.notes()[0]


def test_a_loader_that_is_quicker_than_a_workers_handover_gets_none(helping, monkeypatch):
    monkeypatch.setattr(loaders, "HANDOVER_S", 10)
    assert not compare(helping, tensors)


def test_a_sampler_may_have_no_length(helping):
    class Pairs:
        def __iter__(self):
            return ([index, index + 1] for index in range(0, ROWS, 2))

    with closing(helping()):
        batches = [batch for (batch,) in DataLoader(tensors(), batch_sampler=Pairs())]
    assert torch.cat(batches).tolist() == list(range(ROWS))


def test_workers_end_with_a_loop_that_breaks_off(helping):
    before = set(multiprocessing.active_children())
    with closing(helping()):
        for index, _ in enumerate(DataLoader(tensors(), 2)):
            if index == 10:
                assert len(set(multiprocessing.active_children()) - before) == 2
                break
    assert set(multiprocessing.active_children()) <= before


def trainer_job(**fields):
    """Two epochs of 20 batches."""
    arguments = {"max_steps": 20, "per_device_train_batch_size": 2, "save_strategy": "steps", "save_steps": 11}
    return Job(rows=lambda: datasets.Dataset.from_list(token_rows(ROWS, 12)), arguments=arguments, **fields)


@pytest.mark.parametrize("is_sft", [False, True])
@pytest.mark.usefixtures("helping")
def test_a_trainer_gets_workers_and_trains_the_same_also_when_resumed(tmp_path, monkeypatch, is_sft):
    if is_sft:
        keywords = {"processing_class": tokenizer()}
        job = trainer_job(trainer=SFTTrainer, config=SFTConfig, collator=None, keywords=lambda _: keywords)
    else:
        job = trainer_job(collator=DataCollatorForSeq2Seq(tokenizer()))
    fetch_ahead = Mock(wraps=loaders._fetch_ahead)
    monkeypatch.setattr(loaders, "_fetch_ahead", fetch_ahead)

    _, stock = job.compare(tmp_path)
    resumed = job.run(tmp_path, winner(), resume=str(tmp_path / "checkpoint-11"))

    assert fetch_ahead.call_count == 3
    assert (resumed.update - stock.update).norm() < 1e-4 * stock.update.norm()


@pytest.fixture
def pinning(monkeypatch):
    """Tells which batches of an epoch are pinned. Without a GPU, a marked copy stands for that."""

    def pin_memory(tensor):
        copy = tensor.clone()
        copy.is_marked = True
        return copy

    def pinned(loader, use=lambda batch, index: None):
        watching = loaders.Loaders(helps=False, pins=True)
        marks = []
        try:
            for index, (batch,) in enumerate(loader):
                assert batch.tolist() == [2 * index, 2 * index + 1]
                marks.append(hasattr(batch, "is_marked"))
                use(batch, index)
        finally:
            watching.close()
        return [index for index, is_marked in enumerate(marks) if is_marked]

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    monkeypatch.setattr(torch, "empty_like", lambda tensor, pin_memory: tensor.new_zeros(tensor.shape).pin_memory())
    return pinned


def test_batches_are_pinned_once_the_script_is_seen_to_leave_them_alone(pinning):
    assert pinning(DataLoader(tensors(), 2)) == list(range(9, 20))


@pytest.mark.parametrize("write", [lambda batch: batch.add_(1), lambda batch: batch.numpy().fill(7)])
def test_those_of_a_script_that_writes_to_them_are_not(pinning, write):
    assert not pinning(DataLoader(tensors(), 2), lambda batch, _: write(batch))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_late_write_ends_it(pinning, workers):
    loader = DataLoader(tensors(), 2, num_workers=workers)
    assert max(pinning(loader, lambda batch, index: index == 12 and batch.zero_())) == 12


@pytest.mark.parametrize("is_persistent", [False, True])
def test_batches_from_workers_are_received_ahead_only_while_they_are_watched(pinning, is_persistent):
    loader = DataLoader(tensors(), 2, num_workers=2, persistent_workers=is_persistent)
    threads = set()
    assert pinning(loader, lambda *_: threads.update(each.name for each in threading.enumerate())) == list(range(9, 20))
    assert "sweeper-receiver_0" in threads
    assert not any(hasattr(batch, "is_marked") for (batch,) in loader)


def test_a_workers_error_still_reaches_the_script(pinning):
    with pytest.raises(IndexError, match="worker process"):
        pinning(DataLoader(tensors(), 2, sampler=range(ROWS + 1), num_workers=2))


def test_a_script_that_collects_its_batches_gets_only_so_many_pinned(pinning, monkeypatch):
    monkeypatch.setattr("sweeper.loops.pinning.MOST_BYTES", 5 * 16)
    kept = []
    assert len(pinning(DataLoader(tensors(), 2), lambda batch, _: kept.append(batch))) == 5


def test_views_of_the_data_set_are_not_pinned(pinning):
    data = torch.arange(ROWS)
    assert not pinning(DataLoader(range(ROWS), 2, collate_fn=lambda rows: (data[rows[0] : rows[-1] + 1],)))

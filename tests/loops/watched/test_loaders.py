import os

import datasets
import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from sweeper.loops.watched import loaders

ROWS = 40


@pytest.fixture
def helping(monkeypatch):
    """Any loader counts as slow."""
    monkeypatch.setattr(loaders, "NOTICEABLE", 0)
    monkeypatch.setattr(loaders, "WORKERS_START_S", 0)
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

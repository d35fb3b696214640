"""A framework's trainer gets a rebatched step only while its own methods do nothing but call the stock ones."""

from functools import wraps
from types import SimpleNamespace

import pytest
from jobs import Job
from transformers import Trainer, TrainerCallback

from sweeper.libraries import package_of
from sweeper.loops.trainer import stock
from sweeper.loops.trainer.delegation import only_delegates
from sweeper.loops.trainer.steps import Steps


class Frameworks(Trainer):
    settings = SimpleNamespace(halves=False)

    def compute_loss(self, model, inputs, *args, **kwargs):
        """As LLaMA-Factory's, which has other losses behind switches."""
        if self.settings.halves:
            return super().compute_loss(model, inputs, *args, **kwargs) / 2
        return super().compute_loss(model, inputs, *args, **kwargs)


@pytest.fixture
def rebatched_steps(monkeypatch):
    """The steps so far that were rebatched. This file counts as a framework's."""
    taken = []
    own = Steps._rebatched_step
    monkeypatch.setattr(stock, "PUBLISHED", frozenset({package_of(Frameworks)}))
    monkeypatch.setattr(Steps, "_rebatched_step", lambda *args: taken.append(len(taken)) or own(*args))
    return taken


def test_it_is_rebatched(tmp_path, rebatched_steps):
    ours, _ = Job(trainer=Frameworks).compare(tmp_path)
    assert not ours.warned
    assert rebatched_steps == [0, 1, 2]


def test_a_switch_that_is_turned_on_later_has_its_effect(tmp_path, rebatched_steps):
    def halve_later(trainer):
        class Switching(TrainerCallback):
            def on_step_end(self, *_, **__):
                trainer.settings = SimpleNamespace(halves=True)

        trainer.add_callback(Switching())

    Job(trainer=Frameworks, then=halve_later).compare(tmp_path)
    assert rebatched_steps == [0]


def logged(method):
    @wraps(method)
    def logging(*args):
        print(args)
        return method(*args)

    return logging


class Overrides:
    is_off = False
    is_on = True
    count = 0

    @property
    def is_computed(self):
        return False

    def plain(self, batch):
        return super().plain(batch)

    def nested(self, *args, **kwargs):
        if self.is_on:
            if self.is_off:
                return None
        else:
            raise ValueError
        return super().nested(*args, **kwargs)

    def with_effect(self, batch):
        if self.is_on:
            self.count += 1
        return super().with_effect(batch)

    def by_property(self, batch):
        if self.is_computed:
            return None
        return super().by_property(batch)

    def by_number(self, batch):
        if self.count:
            return None
        return super().by_number(batch)

    def by_batch(self, batch):
        if batch.is_off:
            return None
        return super().by_batch(batch)

    def dropping(self, batch, **_):
        return super().dropping(batch)

    def with_default(self, batch, scale=2):
        return super().with_default(batch, scale)

    def elsewhere(self, batch):
        return super().plain(batch)

    @logged
    def decorated(self, batch):
        return super().decorated(batch)


def test_nothing_else_is_taken_for_a_plain_call():
    methods = {name: method for name, method in vars(Overrides).items() if callable(method)}
    assert {name for name, method in methods.items() if only_delegates(method, name, Overrides())} == {
        "plain",
        "nested",
    }

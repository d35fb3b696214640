"""What a model's code reaches outside its modules: a graph must see it change, and a check must leave it alone."""

import importlib
import random
import sys
from argparse import Namespace
from functools import partial

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

from sweeper.models.state import State
from sweeper.models.surroundings import Surroundings

TEMPERATURE = 1.0
STEP = 0
SEEN = []
DRAWS = np.random.default_rng(0)


def tempered(values):
    return values / TEMPERATURE


class Progress:
    _epoch = 0

    @property
    def epoch(self):
        return self._epoch


class Model(nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.args = Namespace(scale=1.0, logged_loss=0.0, nested={"shift": 0.0})
        self.settings = OmegaConf.create({"noise": {"std": 0.0}})
        self.progress = Progress()
        self.table = np.ones(3)
        self.gain = torch.tensor(1.0)
        self.own_draws = random.Random(0)

    def forward(self, values):
        return self.scaled(values) * self.table[0] * self.gain + self.progress.epoch + self.settings.noise.std

    @torch.autocast("cpu", enabled=False)
    def scaled(self, values):
        if not self.training:
            type(self).calls += 1
            SEEN.append(DRAWS.normal() + self.own_draws.random())
        return tempered(values) * self.args.scale + self.args.nested["shift"]

    def describe(self):
        return STEP


CHANGES = {
    "a global that a helper reads": lambda model, put: put(globals(), "TEMPERATURE", 0.5),
    "an attribute of the arguments": lambda model, put: setattr(model.args, "scale", 2.0),
    "an entry inside them": lambda model, put: model.args.nested.update(shift=1.0),
    "a Hydra config": lambda model, put: OmegaConf.update(model.settings, "noise.std", 0.1),
    "a property": lambda model, put: setattr(model.progress, "_epoch", 1),
    "an array": lambda model, put: model.table.fill(2),
    "a number in a tensor": lambda model, put: model.gain.mul_(2),
    "a generator": lambda model, put: model.own_draws.random(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_graph_is_not_replayed_after_a_change_to(name, monkeypatch):
    model = Model()
    state = State(model)
    assert state.holds()
    CHANGES[name](model, monkeypatch.setitem)
    assert not state.holds()


def test_it_is_after_a_change_to_what_the_forward_pass_does_not_name(monkeypatch):
    model = Model()
    state = State(model)
    model(torch.ones(3))
    model.args.logged_loss = 3.0
    model.args.scale = float("1")
    monkeypatch.setitem(globals(), "STEP", 7)
    assert state.holds()


def test_a_closure_of_a_replaced_forward_counts():
    rate = 1.0
    model = nn.Identity()
    model.forward = partial(lambda offset, values: rate * values + offset, 1)
    state = State(model)
    rate = 2.0
    assert not state.holds()


def test_what_a_pass_has_written_is_put_back():
    model = Model().eval()
    surroundings = Surroundings(model)
    model(torch.ones(3))
    first = SEEN[-1]
    assert surroundings.changed()
    surroundings.restore()
    assert (SEEN, Model.calls, surroundings.changed()) == ([], 0, None)
    model(torch.ones(3))
    assert [first] == SEEN


PACKAGE = """
import random
from torch import nn

GAIN = 1.0
CACHE = {}
DRAWS = random.Random(0)

class Layer(nn.Module):
    def forward(self, values):
        CACHE[values.shape] = True
        self.args.calls += 1
        return values * GAIN * self.args.scale + DRAWS.random()
"""


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A layer of a package that lies where pip puts them, and that package."""
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/layers_by_pip.py").write_text(PACKAGE)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    package = importlib.import_module("layers_by_pip")
    layer = package.Layer()
    layer.args = Namespace(scale=1.0, calls=0)
    yield layer, package
    del sys.modules["layers_by_pip"]


@pytest.mark.parametrize("name", ["GAIN", "scale"])
def test_a_graph_sees_what_an_installed_package_reads(installed, name):
    layer, package = installed
    state = State(layer)
    setattr(package if name == "GAIN" else layer.args, name, 2.0)
    assert not state.holds()


def test_an_installed_package_keeps_its_caches_and_nothing_else_of_a_pass(installed):
    layer, package = installed
    surroundings = Surroundings(layer)
    first = layer(torch.ones(3))
    surroundings.restore()
    assert (layer.args.calls, len(package.CACHE), surroundings.written()) == (0, 1, None)
    assert torch.equal(layer(torch.ones(3)), first)

"""Scripts that own their loops, under the options that need a GPU."""

import subprocess
import sys
from contextlib import closing

import command
import pytest
import torch
from own_loops import OWN_LOOP
from torch.utils.data import DataLoader

from sweeper.loops.loaders import Loaders

REPLAYED = ["graphs=cuda", "fusion=optimizer"]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, REPLAYED) for kind in ("scaled", "ema", "gan", "evaluates")),
        ("gan", [*REPLAYED, "compile=layers"]),
        ("closure", ["graphs=cuda", "compile=model"]),
    ],
)
@pytest.mark.usefixtures("nothing_remembered")
def test_it_trains_the_same(tmp_path, kind, options):
    script = [sys.executable, OWN_LOOP, kind]
    subprocess.run(script, cwd=tmp_path, check=True)
    plain = torch.load(tmp_path / "update.pt")

    done = command.run("run", "--strict", *options, "--", *script, cwd=tmp_path)

    assert done.returncode == 0, done.stderr
    assert set(options) <= set(done.stderr.rpartition("ended with")[2].replace(",", "").split()), done.stderr
    assert (torch.load(tmp_path / "update.pt") - plain).norm() < 1e-3 * plain.norm()


def test_a_loaders_batches_come_pinned():
    watching = Loaders(helps=True, pins=True)
    try:
        batches = list(DataLoader(torch.arange(40), 2))
    finally:
        watching.close()
    assert batches[-1].is_pinned()
    assert torch.cat([batch.to("cuda", non_blocking=True) for batch in batches]).tolist() == list(range(40))


@pytest.mark.parametrize("is_persistent", [False, True])
def test_a_thread_pins_those_from_workers_until_the_script_writes_to_one(is_persistent):
    loader = DataLoader(torch.arange(80), 2, num_workers=2, persistent_workers=is_persistent)
    with closing(Loaders(helps=True, pins=True)):
        first = list(loader)
        pinned = [batch.is_pinned() and (index < 20 or batch.add_(1).any()) for index, batch in enumerate(loader)]
    assert torch.cat(first).tolist() == list(range(80))
    assert all(batch.is_pinned() for batch in first[10:])
    assert list(map(bool, pinned)) == [True] * 21 + [False] * 19


def test_they_stay_pinned_when_workers_take_over(monkeypatch):
    for threshold in ("NOTICEABLE", "WORKERS_START_S", "HANDOVER_S"):
        monkeypatch.setattr(f"sweeper.loops.loaders.{threshold}", 0)
    with closing(Loaders(helps=True)) as watching:
        batches = list(DataLoader(torch.arange(40), 2, pin_memory=True))
    assert "was given" in watching.notes()[0]
    assert all(batch.is_pinned() for batch in batches)


@pytest.mark.parametrize(
    ("script", "kind"),
    [("odd_loop.py", "reads_a_changing_global"), ("odd_loop.py", "writes_globals"), ("own_loop.py", "late_penalty")],
)
@pytest.mark.usefixtures("nothing_remembered")
def test_no_graph_is_replayed_where_it_would_be_wrong(tmp_path, script, kind):
    words = [sys.executable, OWN_LOOP.with_name(script), kind]
    subprocess.run(words, cwd=tmp_path, check=True)
    plain = torch.load(tmp_path / "update.pt")

    done = command.run("run", *REPLAYED, "--", *words, cwd=tmp_path)

    assert done.returncode == 0, done.stderr
    assert (torch.load(tmp_path / "update.pt") - plain).norm() < 1e-3 * plain.norm()

"""Sharing GPUs. The cells run on the CPU, in slots that stand for cards."""

import os
import time
import uuid

import pytest
from command import environment
from lab import TASK

from sweeper.config import DeviceKind, Machine
from sweeper.launch import locks
from sweeper.launch.local import LocalLauncher, visible_gpus
from sweeper.launch.stages import stage
from sweeper.launch.supervisor import Gpu


@pytest.fixture
def card():
    made = Gpu("GPU-as-inherited", f"GPU-{uuid.uuid4()}")
    yield made
    locks.gpu_lock(made.uuid).unlink(missing_ok=True)


@pytest.mark.parametrize(
    ("inherited", "names"), [(None, ["0", "1"]), ("5,7", ["5", "7"]), ("GPU-b1, GPU-c2", ["GPU-b1", "GPU-c2"])]
)
def test_an_inherited_choice_of_gpus_is_passed_on(monkeypatch, inherited, names):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if inherited:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", inherited)
    assert visible_gpus(Machine(DeviceKind.cuda, gpus=["a", "b"])) == [Gpu(names[0], "a"), Gpu(names[1], "b")]


def test_two_sweeps_take_turns_on_a_card_and_another_process_is_reported(lab, card, monkeypatch):
    (lab.path / "nvidia-smi").write_text(f"#!/bin/sh\necho 'GPU-other, 7'; echo '{card.uuid}, 4242'")
    (lab.path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{lab.path}{os.pathsep}{os.environ['PATH']}")
    (lab.path / "spy.py").write_text("import os\ndef patch(m): m.x = 1; print(os.environ['CUDA_VISIBLE_DEVICES'])")
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    monkeypatch.syspath_prepend(lab.path)
    launchers, places = [], []
    for _ in range(2):
        cell = lab.plan(TASK, "kernels=custom", "kernels.patch=spy.patch").find("candidate")
        stage(lab.folder, lab.manifest)
        launchers.append(LocalLauncher(lab.folder, lab.manifest.settings.launcher, [card]))
        launchers[-1].submit([cell.id])
        places.append(lab.folder.cell(cell.id))

    at_once = set()
    while any([launcher.poll() for launcher in launchers]):  # noqa: C419 - both must be polled
        at_once.add(sum(place.pid.exists() for place in places))
        time.sleep(0.05)

    assert max(at_once) == 1
    for place in places:
        assert "GPU-as-inherited" in place.log.read_text()
        assert "another process (pid 4242)" in place.read_result().warnings[0]


def test_a_cell_waits_until_it_can_have_all_its_gpus(lab, monkeypatch):
    lab.plan("parallel=ddp")
    launcher = LocalLauncher(lab.folder, lab.manifest.settings.launcher, [Gpu(str(n), str(n)) for n in range(3)])
    started = []
    monkeypatch.setattr(launcher, "_start", lambda cell_id, gpus: started.append(len(gpus)))
    launcher.submit(cell_ids := stage(lab.folder, lab.manifest))
    assert launcher.poll() == set(cell_ids[2:])
    launcher.free.append(Gpu("0", "0"))
    assert (launcher.poll(), started) == (set(), [1, 1, 2])

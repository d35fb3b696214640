"""Sharing GPUs. The cells run on the CPU, in slots that stand for cards."""

import fcntl
import os
import time
import uuid
from contextlib import ExitStack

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
    for path in locks.SHARED.glob(f"*{made.uuid}*"):
        path.unlink()


@pytest.mark.parametrize(
    ("inherited", "names"), [(None, ["0", "1"]), ("5,7", ["5", "7"]), ("GPU-b1, GPU-c2", ["GPU-b1", "GPU-c2"])]
)
def test_an_inherited_choice_of_gpus_is_passed_on(monkeypatch, inherited, names):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if inherited:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", inherited)
    assert visible_gpus(Machine(DeviceKind.cuda, gpus=["a", "b"])) == [Gpu(names[0], "a"), Gpu(names[1], "b")]


@pytest.mark.slow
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


@pytest.mark.slow
def test_the_reference_and_the_yardstick_share_a_card_and_a_timed_cell_has_it_alone(lab, card):
    study = lab.plan("precision=bf16", "baseline.precision=bf16")
    launcher = LocalLauncher(lab.folder, lab.manifest.settings.launcher, [card])
    launcher.submit(stage(lab.folder, lab.manifest))
    seen = set()
    while launcher.poll():
        seen.add(tuple(cell.roles[0] for cell in study.cells if lab.folder.cell(cell.id).pid.exists()))
        time.sleep(0.02)

    assert {roles for roles in seen if len(roles) > 1} == {("reference", "yardstick")}
    assert [lab.folder.cell(cell.id).read_result().status for cell in study.cells] == ["ok"] * 3
    assert launcher.free == [card]


@pytest.mark.slow
def test_the_references_job_goes_on_with_a_search_once_the_yardstick_has_left_the_card(lab, card):
    study = lab.plan("+experiment=auto", "precision=bf16", "baseline.precision=bf16", "search.minutes=0.001")
    study.prepared.machine.gpus = [card.uuid]
    launcher = LocalLauncher(lab.folder, lab.manifest.settings.launcher, [card])
    places = {cell.roles[0]: lab.folder.cell(cell.id) for cell in study.cells}
    with locks.opened(locks.gpu_lock(card.uuid)) as lock:
        assert locks.try_lock(lock, fcntl.LOCK_SH)  # as a slow yardstick holds it
        launcher.submit(stage(lab.folder, lab.manifest))
        assert len(launcher.poll()) == 2
        while not (places["reference"].result.exists() and places["yardstick"].result.exists()):
            time.sleep(0.05)
        time.sleep(2)
        assert not places["baseline"].path.exists()
    while launcher.poll():
        time.sleep(0.05)

    assert places["baseline"].read_result().speed
    assert launcher.free == [card]


@pytest.mark.parametrize("facts", [{"memory_gb": 0.001}, {"exclusive": True}], ids=str)
def test_they_take_turns_on_a_card_that_is_too_small_or_admits_one_process(lab, card, monkeypatch, facts):
    vars(lab.plan("precision=bf16").prepared.machine).update(facts)
    launcher, started = LocalLauncher(lab.folder, lab.manifest.settings.launcher, [card]), []
    monkeypatch.setattr(launcher, "_start", lambda cell_id, gpus: started.append(gpus))
    launcher.submit(stage(lab.folder, lab.manifest))
    launcher.poll()
    assert started == [[card]]


@pytest.mark.parametrize(("held", "wanted", "free"), [(0, 1, True), (0, 0, False), (1, None, False), (None, 1, False)])
def test_a_half_of_a_card_keeps_other_sweeps_from_that_half_and_from_the_whole(card, held, wanted, free):
    with ExitStack() as stack:

        def take(half):
            needed = locks.for_gpu(card.uuid, half)
            return all(locks.try_lock(stack.enter_context(locks.opened(path)), kind) for path, kind in needed)

        assert take(held)
        assert take(wanted) is free

"""Cells of several processes, with real gloo."""

import pytest
from lab import row, rows

from sweeper.config import Launcher, LauncherKind, Settings
from sweeper.launch import sbatch
from sweeper.launch.local import LocalLauncher
from sweeper.launch.stages import stage
from sweeper.launch.supervisor import Gpu


def test_unequal_ranks_match_the_one_process_reference(lab):
    workload = lab.sweep("parallel=none,ddp,zero", "baseline.parallel=ddp", "budget=150", "baseline.budget=150")
    assert [(cell.verdict, cell.logic) for cell in rows(workload)] == [("equivalent", "passed")] * 3
    alone, zero = row(workload, "parallel=none"), row(workload, "parallel=zero")
    assert zero.tokens_per_s_per_gpu == zero.tokens_per_s / 2
    assert "2 processes exchanged gradients through gloo" in " ".join(zero.proofs)
    assert (alone.speedup, "is not ranked" in alone.reason) == (None, True)


def test_a_rank_that_is_dealt_nothing_changes_nothing(lab):
    overrides = "task._target_=tasks.Regression", "parallel=ddp", "step_tokens=2"  # one example a timed step
    workload = lab.sweep(*overrides)
    losses = [lab.folder.cell(key).read_result().speed.losses for key in (row(workload).id, workload.baseline)]
    assert row(workload).verdict == "equivalent"
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_a_rank_that_dies_ends_the_cell(lab):
    cell = row(lab.sweep("parallel=ddp", "kernels.patch=mishaps.segfaults"))
    assert (cell.status, "killed by signal 11" in cell.reason) == ("crashed", True)


def test_a_cell_waits_until_it_can_have_all_its_gpus(lab, monkeypatch):
    lab.plan("parallel=ddp")
    launcher = LocalLauncher(lab.folder, lab.manifest.settings.launcher, [Gpu(str(n), str(n)) for n in range(3)])
    started = []
    monkeypatch.setattr(launcher, "_start", lambda cell_id, gpus: started.append(len(gpus)))
    launcher.submit(cell_ids := stage(lab.folder, lab.manifest))
    assert launcher.poll() == set(cell_ids[2:])
    launcher.free.append(Gpu("0", "0"))
    assert (launcher.poll(), started) == (set(), [1, 1, 2])


@pytest.mark.parametrize(
    ("given", "asked"),
    [(None, "gpu:4"), ("gpu", "gpu:4"), ("gpu:h100:1", "gpu:h100:4"), ("gpu:3090ti,nvme:9", "gpu:3090ti:4,nvme:9")],
)
def test_slurm_is_asked_for_a_gpu_a_process(given, asked):
    options = sbatch.for_cells(Settings(launcher=Launcher(LauncherKind.slurm, gres=given)), processes=4)
    assert (options["gres"], options["cpus_per_task"]) == (asked, 16)

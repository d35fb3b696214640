"""Sweeps on a real SLURM cluster with fake GPUs and no sacct."""

import sys

import pytest
from cluster import HANGS, SLURM, sandbox, scripts
from command import report_in, run, start, wait_for
from lab import head_start, row
from tuning import TRAIN

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm")]


@pytest.fixture(scope="module")
def cluster():
    with sandbox() as made:
        yield made


def test_an_array_from_inside_an_allocation_with_a_segfault(cluster, tmp_path):
    options = "launcher.gres=gpu:1", "launcher.mem_gb=4", "launcher.parallelism=2", "launcher.setup=[touch ran]"
    comment = "+launcher.sbatch.comment='a; touch $(taken)'"
    arguments = *SLURM, *options, comment, "kernels=custom", "kernels.patch=mishaps.segfaults"
    done = run(*arguments, prefix=(*cluster.inside, "srun", "--mem-per-cpu=500"), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    workload = report_in(tmp_path / "my out")
    assert workload.cell(workload.winner).verdict == "equivalent"
    assert (row(workload).status, "Segmentation fault" in row(workload).reason) == ("crashed", True)
    (script,) = scripts(tmp_path)
    assert all(f"#SBATCH --{line}\n" in script for line in ("array=0-2%2", "gres=gpu:1", "mem=4096M", "no-requeue"))
    assert (tmp_path / "ran").exists()
    assert "a; touch $(taken)" in cluster.ask("squeue", "--states=all", "--format=%k")


def test_a_detached_sweep_runs_its_second_stage_and_its_report(cluster, login, tmp_path, monkeypatch):
    folders = dict.fromkeys(("DIR", "DATA_DIR", "CACHE_DIR"), str(tmp_path))
    for name, value in (folders | {"MODE": "offline", "ERROR_REPORTING": "false"}).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    arguments = "precision=bf16", "checkpointing=none", "check.logic=all", "launcher.gpus_per_node=1"
    head_start(tmp_path / "my out", *SLURM, "precision=bf16", roles=["reference", "yardstick"])
    done = login(*SLURM, *arguments, "launcher.detach=true", "tracker=wandb")
    assert "Submitted 2 cells" in done.stdout, done.stderr
    assert not (tmp_path / "my out/report.json").exists()
    assert "The sweep is running" in login("status", "my out").stdout
    cluster.drain()
    workload = report_in(tmp_path / "my out")
    assert workload.cell(row(workload).twin).roles == ["twin"]
    assert row(workload).logic == "passed"
    assert [("gpus-per-node" in text, "afterany" in text) for text in scripts(tmp_path)] == [
        (True, False),
        (False, True),
    ] * 2
    assert "has finished" in login("status", "my out").stdout
    assert len(list(tmp_path.glob("wandb/offline-run-*"))) == 1 + len(workload.cells)


def test_resume_carries_on_where_compute_nodes_may_not_submit(cluster, login, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/sbatch").write_text("#!/bin/sh\necho 'sbatch: error: Access/permission denied' >&2; exit 1")
    (tmp_path / "bin/sbatch").chmod(0o755)
    forbid = f"launcher.setup=['export PATH={tmp_path}/bin:$PATH']"
    head_start(tmp_path / "my out", *SLURM, "precision=bf16", roles=["reference", "yardstick"])
    login(*SLURM, "baseline.precision=bf16", "precision=bf16", "launcher.detach=true", forbid)
    cluster.drain()
    shown = login("status", "my out").stdout
    assert "permission denied" in shown
    assert "sweeper resume 'my out'" in shown
    assert report_in(tmp_path / "my out").winner is None
    assert login("resume", "my out", "launcher.detach=false").returncode == 0
    assert report_in(tmp_path / "my out").winner


def test_a_later_driver_takes_over_and_sees_a_time_limit(cluster, login, tmp_path):
    head_start(tmp_path / "my out", *SLURM)
    driver = start(*SLURM, *HANGS, prefix=cluster.inside, cwd=tmp_path)
    wait_for((tmp_path / "pids").exists)
    driver.kill()
    driver.communicate()
    wait_for(lambda: len(cluster.ask("squeue", "--noheader").splitlines()) == 1)
    cluster.ask(
        "scontrol", "update", f"job={cluster.ask('squeue', '--noheader', '--format=%i').strip()}", "EndTime=now+1"
    )
    assert login("resume", "my out").returncode == 0
    assert row(report_in(tmp_path / "my out")).status == "timeout"
    assert len(scripts(tmp_path)) == 1


def test_cancel_stops_a_detached_sweep_and_resume_completes_it(cluster, login, tmp_path):
    head_start(tmp_path / "my out", *SLURM)
    login(*SLURM, *HANGS, "launcher.detach=true")
    wait_for((tmp_path / "pids").exists)
    assert login("cancel", "my out").returncode == 0
    assert row(report_in(tmp_path / "my out")).status == "cancelled"
    assert not cluster.ask("squeue", "--noheader", "--states=pending,running")
    (tmp_path / "release").touch()
    assert login("resume", "my out", "launcher.detach=false").returncode == 0
    assert row(report_in(tmp_path / "my out")).verdict == "equivalent"
    assert len(list(tmp_path.glob("my out/superseded/*"))) == 1


def test_a_cell_of_two_processes_gets_two_gpus(login, tmp_path):
    head_start(tmp_path / "my out", *SLURM, roles=["reference"])
    done = login(*SLURM, "parallel=ddp", "launcher.gres=gpu:1")
    assert row(report_in(tmp_path / "my out")).verdict == "equivalent", done.stderr
    assert ["--gres=gpu:2" in text for text in scripts(tmp_path)] == [False, True]


def test_the_login_node_does_not_decide_for_the_compute_nodes(login):
    done = login("launcher=slurm", "--dry-run")
    assert "precision=bf16 kernels=none checkpointing=full budget=16k" in done.stdout


def test_a_refusal_by_slurm_is_bad_input(login):
    done = login(*SLURM, "launcher.partition=nowhere")
    assert done.returncode == 2
    assert "invalid partition" in done.stderr.lower()
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("detach", [False, True])
def test_the_cells_of_a_search_for_a_script_are_one_job(cluster, login, tmp_path, detach):
    options = [word for word in SLURM if word.startswith(("launcher", "hydra", "device", "timing"))]
    done = login(
        "tune", *options, "launcher.retries=0", f"launcher.detach={detach}", "--", sys.executable, TRAIN, "plain"
    )
    assert done.returncode == 0, done.stderr
    cluster.drain()
    workload = report_in(tmp_path / "my out")
    assert (bool(workload.winner), workload.unfinished) == (True, None)
    assert sum(cell.status == "ok" for cell in workload.cells) >= 3
    assert sum("afterany" not in text for text in scripts(tmp_path)) == 1

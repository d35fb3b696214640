"""Settings of real sites and users, on a real SLURM with accounting, small arrays and a second cluster.

The cells are unsupported on a CPU, which their real workers find out before they import torch.
"""

import os
import shutil
from dataclasses import replace

import pytest
from cluster import SLURM, sandbox, scripts
from command import report_in, wait_for
from lab import TASK, Lab, head_start, rows

from sweeper.config import DeviceKind, Launcher, LauncherKind, Settings
from sweeper.errors import SchedulerError
from sweeper.launch.slurm import SlurmLauncher
from sweeper.records import CellFolder, Folder, Job, files

CONF = """MaxArraySize=3
PartitionName=short Nodes=n1 MaxTime=30
PartitionName=secret Nodes=n1 Hidden=YES"""
QUICKLY_OVER = "graphs=cuda"
HELD = {"hold": True}
pytestmark = pytest.mark.xdist_group("sites")


@pytest.fixture(scope="module")
def cluster():
    with sandbox(CONF, accounting=True) as made:
        yield made


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    study = Lab(home := tmp_path_factory.mktemp("plan")).plan(TASK, QUICKLY_OVER)
    return Job(study.find("candidate"), study.prepared, str(home), study.cells[0].id)


@pytest.fixture
def submitted(cluster, login, job, tmp_path):
    """Submit some cells with these settings, and return their launcher."""

    def submit(count=1, **settings):
        folder, names = Folder(tmp_path / "my out"), [f"cell{number}" for number in range(count)]
        for name in names:
            files.write(folder.cell(name).config, replace(job, cell=replace(job.cell, id=name)))
        launcher = Launcher(LauncherKind.slurm, cpus=1, **settings)
        made = SlurmLauncher(folder, Settings(DeviceKind.cpu, launcher=launcher))
        made.submit(names)
        return made

    yield submit
    for name in ("lab", "far"):
        cluster.ask("scancel", f"--clusters={name}", "--user=root")
    cluster.drain()


@pytest.fixture
def limit(cluster):
    """Set a limit of the QOS, until the test ends."""
    names = []

    def set_limit(name, value):
        names.append(name)
        cluster.ask("sacctmgr", "--immediate", "modify", "qos", "normal", "set", f"{name}={value}")

    yield set_limit
    for name in list(names):
        set_limit(name, -1)


def statuses(launcher):
    wait_for(lambda: not launcher.poll())
    return [files.read(path, dict)["status"] for path in sorted(launcher.folder.path.glob("cells/*/result.json"))]


def assert_followed_and_cancelled(launcher):
    """By a later process, as `status` and `cancel` are."""
    launcher = SlurmLauncher(launcher.folder, launcher.settings)
    assert launcher.poll() == {"cell0"}
    assert [job.reason for job in launcher.live_jobs().values()] == ["JobHeldUser"]
    launcher.cancel()
    assert statuses(launcher) == ["cancelled"]


@pytest.mark.slow
def test_no_variable_hides_a_job_from_squeue_or_scancel(submitted, monkeypatch):
    filters = {"SQUEUE_PARTITION": "short", "SQUEUE_USERS": "nobody", "SQUEUE_ACCOUNT": "other"}
    for name, value in (filters | {"SCANCEL_STATE": "RUNNING", "SCANCEL_PARTITION": "short"}).items():
        monkeypatch.setenv(name, value)
    assert_followed_and_cancelled(submitted(sbatch=HELD))


def test_a_job_in_a_hidden_partition_is_seen_by_a_user_who_is_not_root(cluster, submitted, tmp_path, monkeypatch):
    launcher = submitted(partition="secret", sbatch=HELD)
    as_nobody = *cluster.inside, "setpriv", "--reuid=nobody", "/usr/bin/squeue"
    assert not cluster.ask(*as_nobody[len(cluster.inside) :], "--noheader")
    (tmp_path / "squeue").write_text(f'#!/bin/sh\nexec {" ".join(map(str, as_nobody))} "$@"')
    (tmp_path / "squeue").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert_followed_and_cancelled(launcher)


@pytest.mark.parametrize(
    ("named", "variable"), [("far", None), ("far,lab", None), (None, "SBATCH_CLUSTERS"), (None, "SLURM_CLUSTERS")]
)
def test_the_cluster_that_took_the_job_is_asked(cluster, submitted, monkeypatch, named, variable):
    with monkeypatch.context() as shell:
        if variable:
            shell.setenv(variable, "far")
        launcher = submitted(sbatch=HELD | {"clusters": named})
    assert launcher.record.cluster in (named or "far").split(",")
    assert cluster.ask("squeue", "--noheader", f"--clusters={launcher.record.cluster}", f"--name={launcher.name}")
    assert_followed_and_cancelled(launcher)


def test_a_renamed_job_is_followed_but_not_by_a_copy_of_its_folder(cluster, submitted, tmp_path):
    launcher = submitted(sbatch=HELD)
    cluster.ask("scontrol", "update", f"job={launcher.record.cells['cell0']}", "name=other")
    SlurmLauncher(Folder(shutil.copytree(launcher.folder.path, tmp_path / "copy")), launcher.settings).cancel()
    assert_followed_and_cancelled(launcher)


@pytest.mark.parametrize("by_variable", [False, True])
@pytest.mark.slow
def test_with_export_none_a_cell_sees_what_the_setup_lines_loaded(submitted, tmp_path, monkeypatch, by_variable):
    (tmp_path / "sitecustomize.py").write_text("import sys; 'sweeper.worker.main' in sys.orig_argv and print('loaded')")
    monkeypatch.setenv("SBATCH_EXPORT", "NONE" if by_variable else "ALL")
    setup = [f"export PYTHONPATH={tmp_path}:{os.environ['PYTHONPATH']}"]
    launcher = submitted(setup=setup, sbatch={} if by_variable else {"export": "NONE"})
    assert statuses(launcher) == ["unsupported"]
    assert "loaded" in launcher.folder.cell("cell0").log.read_text()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "short 7:00 100M gres:gpu:2"),
        ({"partition": "gpu", "time_min": 20, "mem_gb": 1, "gres": "gpu:1"}, "gpu 20:00 1G gres:gpu:1"),
    ],
)
def test_a_setting_wins_and_the_environment_fills_in_the_rest(cluster, submitted, monkeypatch, settings, expected):
    variables = {"PARTITION": "short", "TIMELIMIT": "7", "MEM_PER_CPU": "100", "GRES": "gpu:2"}
    for name, value in (variables | {"JOB_NAME": "mine", "WAIT": "1", "ARRAY_INX": "0-1", "REQUEUE": "1"}).items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    launcher = submitted(sbatch=HELD, **settings)
    shown = cluster.ask("squeue", "--noheader", "--array", "--format=%j %P %l %m %b")
    assert shown.replace("gres/", "gres:") == f"{launcher.name} {expected}\n"


def test_the_queue_is_fed_as_it_drains(cluster, submitted, limit, capfd):
    limit("MaxSubmitJobsPerUser", 4)
    launcher = submitted(6, sbatch=HELD)
    assert (len(launcher.record.cells), len(launcher.poll())) == (4, 6)
    assert "as the queue drains" in capfd.readouterr().err
    launcher.settings.launcher.sbatch = {}
    cluster.ask("scontrol", "release", ",".join(launcher.record.cells.values()))
    assert statuses(launcher) == ["unsupported"] * 6


def test_parallelism_holds_across_arrays(submitted):
    launcher = submitted(7, parallelism=4, sbatch=HELD)
    assert (len(launcher.poll()), len(launcher.live_jobs())) == (7, 4)


def test_a_sweep_waits_for_the_users_other_jobs_but_not_for_a_limit_of_zero(cluster, submitted, limit, monkeypatch):
    monkeypatch.setattr("sweeper.launch.slurm.FULL_QUEUE_PAUSE_S", 0)
    limit("MaxSubmitJobsPerUser", 1)
    other = cluster.ask("sbatch", "--parsable", "--hold", "--output=/dev/null", "--wrap=true").strip()
    launcher = submitted(sbatch=HELD)
    assert (launcher.poll(), launcher.record.cells) == ({"cell0"}, {})
    cluster.ask("scancel", other)
    wait_for(lambda: launcher.poll() and launcher.record.cells)
    launcher.cancel()
    assert statuses(launcher) == ["cancelled"]
    limit("MaxSubmitJobsPerUser", 0)
    with pytest.raises(SchedulerError, match="QOSMaxSubmitJobPerUserLimit"):
        submitted()


@pytest.mark.slow
def test_a_detached_sweep_keeps_a_place_for_its_follow_up_job(cluster, login, limit, tmp_path, monkeypatch):
    limit("MaxSubmitJobsPerUser", 3)
    monkeypatch.setenv("SBATCH_GRES", "gpu:2")
    head_start(tmp_path / "my out", *SLURM)
    done = login(*SLURM, QUICKLY_OVER, "budget=1,2,3", "launcher.detach=true")
    assert "Submitted 3 cells" in done.stdout, done.stderr
    cluster.drain()
    assert [cell.status for cell in rows(report_in(tmp_path / "my out"))] == ["unsupported"] * 3
    assert [("gpu:2" in text, "afterany" in text) for text in scripts(tmp_path)][-2:] == [(True, False), (False, True)]
    jobs = cluster.ask("squeue", "--states=all", "--format=%m %b").splitlines()
    assert {line for line in jobs if line.startswith("2G")} == {"2G N/A"}  # the follow-up jobs have no GPU


@pytest.mark.parametrize(("partition", "max_wall"), [("short", -1), ("gpu", 30)])
def test_a_job_that_could_never_start_is_refused(cluster, submitted, limit, partition, max_wall):
    limit("MaxWall", max_wall)
    with pytest.raises(SchedulerError, match=r"never start the jobs in the partition \w+: (Partition|QOS).* time=62"):
        statuses(submitted(partition=partition))
    assert not cluster.ask("squeue", "--noheader")


def test_a_follow_up_job_that_could_never_start_does_not_count_as_running(cluster, submitted):
    launcher = submitted(sbatch=HELD, follow_up_partition="short")
    cluster.ask("scontrol", "update", "partition=short", "MinNodes=2")
    launcher.follow_with(print)
    cluster.ask("scancel", launcher.record.cells["cell0"])
    wait_for(lambda: not launcher.live_jobs())
    cluster.ask("scontrol", "update", "partition=short", "MinNodes=0")
    assert "launcher.follow_up_partition" in launcher.record.refusal


def test_the_result_of_a_completed_job_is_waited_for(cluster, submitted, monkeypatch):
    launcher = submitted(2)
    cluster.drain()
    with monkeypatch.context() as nfs:
        nfs.setattr(CellFolder, "read_result", lambda _: None)
        assert launcher.poll() == {"cell0", "cell1"}
    launcher.folder.cell("cell1").result.unlink()
    monkeypatch.setattr("sweeper.launch.slurm.LATE_FILES_S", 1)
    assert statuses(launcher) == ["unsupported", "lost"]

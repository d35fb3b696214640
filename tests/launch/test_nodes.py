"""Cells on two nodes of a real SLURM cluster."""

import pytest
from cluster import SLURM, sandbox, scripts
from command import report_in, start, wait_for
from lab import QUICK, TASK, head_start, retime, row

from sweeper.cli import main
from sweeper.records import Folder

TWO_NODES = *SLURM, "launcher.nodes=2", "parallel=ddp"
SECRET = "hf_a1b2c3d4e5f6"
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("nodes")]


@pytest.fixture(scope="module")
def cluster():
    with sandbox() as made:
        yield made


def test_ranks_on_two_nodes_match_the_reference_and_are_retimed(cluster, login, tmp_path):
    arguments = *TWO_NODES, "baseline.parallel=ddp", "parallel=fsdp", "launcher.gres=gpu:1", "launcher.mem_gb=2"
    done = login(*arguments)
    workload = report_in(tmp_path / "my out")
    assert [cell.verdict for cell in workload.cells if cell.competes] == ["equivalent"] * 2, done.stderr
    assert "nodes: 1 of its processes ran on each of n1, n2" in row(workload).proofs
    assert ["--nodes=2" in text for text in scripts(tmp_path)] == [False, True]
    assert all("--gres=gpu:1\n" in text and "--mem=2048M" in text for text in scripts(tmp_path))

    for cell_id, seconds in ((workload.baseline, 1.2), (row(workload).id, 1)):
        retime(Folder(tmp_path / "my out"), cell_id, seconds)
    assert login("resume", "my out", "timing.rematch_seconds=0.1", "timing.heats=1").returncode == 0
    workload = report_in(tmp_path / "my out")
    assert all(cell.retimed for cell in workload.cells if cell.competes)
    assert ["--nodes=2" in text for text in scripts(tmp_path)] == [False, True, True]
    cluster.assert_nothing_is_left()


def test_a_rank_that_is_killed_or_raises_on_the_other_node_ends_only_its_cell(cluster, login, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_API_TOKEN", SECRET)
    head_start(tmp_path / "my out", *SLURM, "launcher.nodes=2")
    done = login(*TWO_NODES, "kernels=custom", "kernels.patch=rank_mishaps.is_killed,rank_mishaps.raises")
    workload = report_in(tmp_path / "my out")
    killed, raised = (row(workload, f"kernels.patch=rank_mishaps.{name}") for name in ("is_killed", "raises"))
    assert (done.returncode, workload.winner) == (0, workload.baseline)
    assert (killed.status, killed.reason.startswith("rank 1: killed by SIGKILL")) == ("oom", True), killed.log_tail
    assert "launcher.mem_gb" in killed.reason
    assert (raised.status, raised.reason.startswith("ValueError")) == ("crashed", True)
    logs = (tmp_path / "my out" / raised.log).parent.glob("log*.txt")
    assert any("the token is ****" in log.read_text() for log in logs)
    cluster.assert_nothing_is_left()
    assert not [
        path for path in tmp_path.glob("my out/**/*") if path.is_file() and SECRET.encode() in path.read_bytes()
    ]


def test_a_sweep_ends_when_a_node_goes_down_and_resumes_once_it_is_back(cluster, login, tmp_path):
    head_start(tmp_path / "my out", *SLURM, "launcher.nodes=2")
    hangs = "kernels=custom", "kernels.patch=rank_mishaps.hangs"
    driver = start(*TWO_NODES, *hangs, "launcher.retries=1", prefix=cluster.inside, cwd=tmp_path)
    wait_for(lambda: (tmp_path / "pids").exists() or driver.poll() is not None)
    assert int((tmp_path / "pids").read_text().split()[0]) in cluster.processes("n2")
    cluster.control("crash", "n2")
    (first,) = wait_for(lambda: list(tmp_path.glob("my out/superseded/*/result.json")))
    assert "its node n2 stopped answering" in first.read_text()
    cluster.ask("scontrol", "update", "node=n2", "state=down", "reason=Not responding")  # as after SlurmdTimeout
    output = driver.communicate(timeout=240)[0]
    workload = report_in(tmp_path / "my out")
    assert (driver.returncode, workload.winner, row(workload).status) == (0, workload.baseline, "lost"), output
    assert "it needs 2 nodes, and gpu has 1 in service (down or drained: n2)" in row(workload).reason
    cluster.assert_nothing_is_left()

    cluster.control("boot", "n2")
    (tmp_path / "release").touch()
    assert login("resume", "my out", "launcher.detach=true").returncode == 0
    cluster.assert_nothing_is_left(after_s=240)
    assert row(report_in(tmp_path / "my out")).verdict == "equivalent"


def test_more_nodes_than_the_partition_has_are_refused(cluster, login, tmp_path):
    done = login(*TWO_NODES, "launcher.nodes=3", "parallel.processes=3")
    assert (done.returncode, scripts(tmp_path)) == (2, [])
    assert "launcher.nodes is 3, but the partition gpu has only 2" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("parallel=ddp", "launcher.nodes needs launcher=slurm"),
        ("launcher=slurm", "every cell has one"),
        ("launcher=slurm parallel=ddp parallel.processes=2,3", "parallel.processes=3 cannot be spread evenly"),
        ("launcher=slurm parallel=ddp +launcher.sbatch.nodes=2", "set launcher.nodes"),
    ],
)
def test_nodes_that_cannot_be_used_are_refused(capsys, arguments, cause):
    assert main([*QUICK, TASK, "launcher.nodes=2", *arguments.split(), "--dry-run"]) == 2
    assert cause in " ".join(capsys.readouterr().err.split())


def test_a_command_is_not_tuned_on_several_nodes(capsys):
    assert main(["tune", "precision=bf16", "launcher=slurm", "launcher.nodes=2", "--", "torchrun", "train.py"]) == 2
    assert "cells run the command on one node" in " ".join(capsys.readouterr().err.split())

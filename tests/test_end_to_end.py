"""The README's command, with real processes and the real language model."""

import json
import shutil
import subprocess
import sys

import pytest
import yaml
from command import environment, report_in, run
from lab import QUICK, row, rows

pytestmark = pytest.mark.xdist_group("end_to_end")


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    done = run("-m", "precision=bf16,fp32", "kernels=liger,none", *QUICK, cwd=home)
    assert done.returncode == 0, done.stderr
    (folder,) = home.glob("outputs/*/*")
    return folder, done


def test_the_grid_is_joined_with_its_reference(swept):
    workload = report_in(swept[0])
    assert {cell.reason for cell in rows(workload, "kernels=liger")} == {"Liger needs a GPU"}
    assert [(cell.verdict, cell.logic) for cell in rows(workload, "kernels=none")] == [("equivalent", "passed")] * 2
    assert row(workload, "precision=fp32", "kernels=none").id == workload.baseline
    assert sorted(cell.roles[0] for cell in workload.cells if not cell.competes) == ["reference", "yardstick"]
    assert all(cell.reason for cell in rows(workload) if cell.id != workload.winner)


def test_the_first_lines_name_the_winner_that_winner_yaml_holds(swept):
    folder, done = swept
    winner = yaml.safe_load((folder / "winner.yaml").read_text())
    assert winner["cell"] == report_in(folder).winner
    assert done.stdout.startswith("Winner: ")
    assert f"Overrides: {' '.join(winner['overrides'])}" in run("report", folder, "--verbose").stdout.splitlines()


def test_a_pipe_gets_plain_lines(swept):
    _, done = swept
    assert "reference: ok" in done.stderr
    assert "\x1b" not in done.stdout + done.stderr
    assert not any(line.endswith(" ") for line in done.stdout.splitlines())


def test_report_json_keeps_its_contract(swept):
    report = json.loads((swept[0] / "report.json").read_text())
    (workload,) = report["workloads"]
    cell = workload["cells"][0]
    assert report["format"] == 1
    assert {"name", "baseline", "winner", "speedup", "cells"} <= workload.keys()
    assert {"id", "roles", "options", "overrides", "status", "verdict", "logic", "reason"} <= cell.keys()
    assert min(cell["tokens_per_s"], cell["peak_memory_gb"], cell["seconds"]["total"], cell["seconds"]["timed"]) > 0
    assert {"loss", "grad", "cosine", "worst_tensor"} <= cell["errors"].keys()


def test_a_moved_folder_is_judged_again_under_new_limits(swept, tmp_path):
    folder = shutil.copytree(swept[0], tmp_path / "moved")
    done = run("report", folder, "select.memory_gb=0.001")
    assert done.returncode == 1
    assert "THE BASELINE IS NOT ELIGIBLE" in done.stdout
    assert not (folder / "winner.yaml").exists()
    assert run("report", folder, "select.memory_gb=null").returncode == 0
    assert report_in(folder) == report_in(swept[0])


@pytest.mark.parametrize("arguments", [["--help"], ["--cfg", "job"], ["report", "{}"], ["--dry-run"]])
def test_the_driver_never_imports_torch(swept, arguments):
    code = "import sys; from sweeper.cli import main; print(main(), 'torch' in sys.modules)"
    command = [sys.executable, "-c", code, *(argument.format(swept[0]) for argument in arguments)]
    assert subprocess.check_output(command, env=environment(), text=True).splitlines()[-1] == "0 False"

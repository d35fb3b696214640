"""The command line, run the way a user runs it."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from sweeper.records import files
from sweeper.records.report import Report

ROOT = Path(__file__).parents[2]
SWEEPER = [sys.executable, "-m", "sweeper"]
OUT = "hydra.sweep.dir=out"


def environment(**more):
    path = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "tests/support"), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"} | more


def run(*arguments, cwd=None, prefix=(), **env):
    command = [*prefix, *SWEEPER, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=environment(**env), timeout=600)


def start(*arguments, cwd=None, prefix=(), **env):
    command = [*prefix, *SWEEPER, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, cwd=cwd, env=environment(**env), start_new_session=True, **pipes)


def report_in(folder):
    return files.read(folder / "report.json", Report).workloads[0]


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)
    return value


def patches(*names):
    return "kernels=custom", "kernels.patch=" + ",".join(f"mishaps.{name}" for name in names)


def hung_processes(home):
    wait_for((home / "pids").exists)
    return [psutil.Process(int(pid)) for pid in (home / "pids").read_text().split()]


def finished(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("cells/*/result.json") if '"ok"' in path.read_text()}

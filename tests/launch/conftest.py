import os
import shlex
import shutil

import pytest


@pytest.fixture
def login(cluster, run_here, tmp_path_factory, monkeypatch):
    """Run a command in this process, as on the cluster's login node: SLURM's clients on its PATH enter the sandbox."""
    clients = tmp_path_factory.mktemp("clients")
    for name in ("sbatch", "squeue", "scancel", "sinfo"):
        command = shlex.join(map(str, [*cluster.inside, shutil.which(name)]))
        (clients / name).write_text(f'#!/bin/sh\nexec {command} "$@"')
        (clients / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{clients}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr("sweeper.launch.slurm.SQUEUE_EVERY_S", 0.5)
    return run_here

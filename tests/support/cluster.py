"""A real SLURM cluster of two nodes, from scripts/slurm-sandbox."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from command import ROOT, wait_for
from lab import QUICK, TASK
from outside import skip_without

SLURM = *QUICK, TASK, "launcher=slurm", "launcher.partition=gpu", "launcher.cpus=1", "hydra.sweep.dir=my out"
HANGS = "kernels=custom", "kernels.patch=mishaps.hangs"


class Cluster:
    def __init__(self, state):
        self.script = "env", f"SLURM_LAB_DIR={state}", ROOT / "scripts/slurm-sandbox"
        self.inside = *self.script, "exec"
        self.environment = dict(os.environ)  # from before a test sets its variables

    def control(self, *arguments):
        return subprocess.check_output([*self.script, *arguments], text=True, env=self.environment)

    def ask(self, *command):
        return self.control("exec", *command)

    def drain(self):
        wait_for(lambda: not self.ask("squeue", "--noheader"))

    def processes(self, node):
        """Those on the node but its slurmd, as {pid: name}."""
        rows = (line.split(maxsplit=1) for line in self.control("ps", node).splitlines())
        return {int(pid): name for pid, name in rows if name != "slurmd"}

    def assert_nothing_is_left(self, after_s=50):
        """By default, sooner than srun would give up on a node."""
        wait_for(
            lambda: not (self.ask("squeue", "--noheader") or self.processes("n1") or self.processes("n2")), after_s
        )


@contextmanager
def sandbox(conf="", accounting=False):
    needed = ["slurmctld", "slurmd", "munged", "ip", *(["slurmdbd", "mariadbd"] if accounting else [])]
    if os.geteuid() or not all(shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") for name in needed):
        skip_without(f"root and {', '.join(needed)}, which .ci/run installs")
    with tempfile.TemporaryDirectory(prefix="slurm-") as state:  # a short path: it holds sockets
        Path(state).chmod(0o755)
        made = Cluster(state)
        made.environment |= {"SLURM_LAB_CONF": conf, "SLURM_LAB_ACCT": str(int(accounting))}
        made.control("start")
        try:
            yield made
        finally:
            made.control("stop")


def scripts(home):
    return [path.read_text() for path in sorted(home.glob("my out/jobs/*_submission.sh"), key=os.path.getmtime)]

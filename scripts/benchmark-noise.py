"""Real sweeps of identical setups on a CPU: how far apart they first read, and how often the baseline stays.

.venv/bin/python scripts/benchmark-noise.py --sweeps 10 --busy
"""

import argparse
import multiprocessing
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sweeper.records import files
from sweeper.records.folder import Folder
from sweeper.records.report import Report

# A step is smaller than any of these budgets, so all three compute the same micro-batches.
IDENTICAL = ["device=cpu", "budget=5000,5001", "baseline.budget=5002"]


def come_and_go(seed: int) -> None:
    draw = random.Random(seed)
    while True:
        time.sleep(draw.uniform(0, 10))
        end = time.monotonic() + draw.uniform(0, 10)
        while time.monotonic() < end:
            pass


def sweep() -> tuple[bool, float]:
    """Whether the baseline stayed, and the fastest first timing over the slowest."""
    with tempfile.TemporaryDirectory() as name:
        command = [sys.executable, "-m", "sweeper", *IDENTICAL, f"hydra.sweep.dir={name}"]
        subprocess.run(command, check=True, capture_output=True)
        folder = Folder(Path(name))
        (workload,) = files.read(folder.path / "report.json", Report).workloads
        first = [folder.cell(row.id).read_result().speed.tokens_per_s for row in workload.cells if row.competes]
    return workload.winner == workload.baseline, max(first) / min(first)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sweeps", type=int, default=10)
    parser.add_argument("--busy", action="store_true", help="beside a process that takes a core half of the time")
    options = parser.parse_args()
    if options.busy:
        multiprocessing.Process(target=come_and_go, args=(0,), daemon=True).start()
    stays, spreads = zip(*(sweep() for _ in range(options.sweeps)), strict=True)
    print(f"the baseline stayed in {sum(stays)} of {options.sweeps} sweeps")
    print("first timings were apart by", ", ".join(f"{spread:.2f}x" for spread in sorted(spreads)))

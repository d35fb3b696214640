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

# A step is smaller than any of these budgets, so all four compute the same micro-batches.
IDENTICAL = ["device=cpu", "budget=5000,5001,5002", "baseline.budget=5003"]
# Nearly all of its time goes into large logits, and so into page faults, whose number varies between processes.
PAGE_FAULTS = ["model=gpt2-124m", "data=shards", "data.max_length=16", "adapter=full", "step_tokens=48"]
PAGE_FAULTS += [f"model.shape.{key}" for key in ("hidden_size=24", "num_hidden_layers=2", "num_attention_heads=2")]


def come_and_go(seed: int) -> None:
    draw = random.Random(seed)
    while True:
        time.sleep(draw.uniform(0, 10))
        end = time.monotonic() + draw.uniform(0, 10)
        while time.monotonic() < end:
            pass


def sweep(overrides: list[str]) -> bool:
    """Whether the baseline stayed."""
    with tempfile.TemporaryDirectory() as name:
        command = [sys.executable, "-m", "sweeper", *overrides, f"hydra.sweep.dir={name}"]
        subprocess.run(command, check=True, capture_output=True)
        folder = Folder(Path(name))
        (workload,) = files.read(folder.path / "report.json", Report).workloads
        first = [folder.cell(row.id).read_result().speed.tokens_per_s for row in workload.cells if row.competes]
        jobs = sum(bool(cell.contenders) for cell in folder.read_manifest().cells)
    stayed = workload.winner == workload.baseline
    print(
        f"first timings {max(first) / min(first):.2f}x apart; re-timing jobs: {jobs}; baseline stayed: {stayed}",
        flush=True,
    )
    return stayed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sweeps", type=int, default=10)
    parser.add_argument("--busy", action="store_true", help="beside a process that takes a core half of the time")
    parser.add_argument(
        "--page-faults", action="store_true", help="with a workload whose speed differs between processes"
    )
    options = parser.parse_args()
    if options.busy:
        multiprocessing.Process(target=come_and_go, args=(0,), daemon=True).start()
    stays = sum(sweep(IDENTICAL + PAGE_FAULTS * options.page_faults) for _ in range(options.sweeps))
    print(f"the baseline stayed in {stays} of {options.sweeps} sweeps")

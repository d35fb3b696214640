"""The driver's own costs: judging a large folder, and launching a cell. Run it with .venv/bin/python."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from sweeper.options.budget import Budget
from sweeper.records import files
from sweeper.records.folder import Folder
from sweeper.records.sketches import BUCKETS, Sketches

TENSORS, LAUNCHES = 500, 20
SWEEPER = [sys.executable, "-m", "sweeper"]


def sweep(folder: Path, *overrides: str) -> Folder:
    subprocess.run([*SWEEPER, "device=cpu", f"hydra.sweep.dir={folder}", *overrides], check=True, capture_output=True)
    return Folder(folder)


def launch_overhead(home: Path) -> float:
    """Liger is refused on a CPU before torch is imported, so such a cell costs only its launch."""
    folder = sweep(home / "launch", "kernels=liger", f"budget=range(100,{101 + LAUNCHES})")
    ends = [path.stat().st_mtime for path in folder.path.glob("cells/*liger*/result.json")]
    return (max(ends) - min(ends)) / LAUNCHES


def enlarge(small: Folder, path: Path, cells: int) -> Folder:
    """A real folder's baseline, many times over, with sketches the size of a large model's."""
    folder = Folder(shutil.copytree(small.path, path))
    manifest = folder.read_manifest()
    reference, baseline = manifest.studies[0].cells
    names = [f"model.layers.{n // 14}.self_attn.proj_{n % 14}.lora_A.default.weight" for n in range(TENSORS)]
    for seed, cell in enumerate((reference, baseline)):
        values = 1 + 1e-6 * np.random.default_rng(seed).normal(size=(TENSORS, BUCKETS))
        sketches = Sketches(1.0, np.ones(20_000), dict(zip(names, values, strict=True)), dict.fromkeys(names, 10**5))
        folder.cell(cell.id).sketches.write_bytes(sketches.to_bytes())
        folder.cell(cell.id).later_sketches.write_bytes(sketches.to_bytes())
        folder.cell(cell.id).distances.unlink(missing_ok=True)
    for tokens in range(1000, 1000 + cells):
        choice = baseline.choice.with_option("budget", Budget(tokens))
        manifest.studies[0].cells.append(replace(baseline, id=f"cell-{tokens}", roles=["candidate"], choice=choice))
        shutil.copytree(folder.cell(baseline.id).path, folder.cell(f"cell-{tokens}").path, copy_function=os.link)
    files.write(folder.manifest, manifest)
    return folder


def report(folder: Folder) -> str:
    start = time.perf_counter()
    process = subprocess.Popen([*SWEEPER, "report", folder.path], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return f"{time.perf_counter() - start:.1f} s in {usage.ru_maxrss * 1024 / 1e9:.2f} GB"


with tempfile.TemporaryDirectory() as name:
    print(f"launch: {launch_overhead(Path(name)):.2f} s per cell")
    small = sweep(Path(name, "small"))
    for count in (100, 1000):
        large = enlarge(small, Path(name, str(count)), count)
        print(f"report, {count} cells: {report(large)} from the sketches, then {report(large)}")

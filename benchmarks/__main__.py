"""Measure rows of the table in docs/benchmarks.md, and print them: python -m benchmarks ROW...

Each command starts with cold caches. Other arguments, such as --steps=120 or --tiny, go to the rows' scripts.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.rows import EXAMPLES, HERE, LLAMA_FACTORY, ROWS, UNSLOTH, Command, Row

COLUMNS = "Row", "Card", "Command, s", "Speed", "Peak GB", "Against", "Its command, s", "Its speed", "Ratio"


@dataclass
class Figures:
    seconds: float  # of the whole command
    rate: float | None = None
    peak_gb: float | None = None


def python_of(command: Command, options: argparse.Namespace) -> str | None:
    others = {UNSLOTH: options.unsloth_python, LLAMA_FACTORY: options.llama_factory_python}
    return others.get(command.needs, sys.executable)


def measure(command: Command, options: argparse.Namespace) -> Figures:
    path = os.pathsep.join(filter(None, [str(HERE.parent), str(EXAMPLES), os.environ.get("PYTHONPATH")]))
    words = command.words(python_of(command, options), options.set, options.arguments)
    with tempfile.TemporaryDirectory() as scratch:
        figures = Path(scratch, "figures.json")
        caches = {
            name: f"{scratch}/{name}" for name in ("XDG_CACHE_HOME", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
        }
        env = os.environ | caches | command.env | {"PYTHONPATH": path, "BENCHMARK_FIGURES": str(figures)}
        began = time.monotonic()
        subprocess.run(words, cwd=options.home, env=env, stdout=sys.stderr, check=True)
        seconds = time.monotonic() - began
        return Figures(seconds, **json.loads(figures.read_text())) if figures.exists() else Figures(seconds)


def cells_of(row: Row, options: argparse.Namespace) -> list[str]:
    """Those of the table, from its third column on."""

    def speed(figures: Figures) -> str:
        return f"{figures.rate:,.{0 if figures.rate > 100 else 2}f} {row.unit}" if figures.rate else ""

    if row.inputs:
        measure(row.inputs, options)
    ours = measure(row.ours, options)
    cells = [f"{ours.seconds:.0f}", speed(ours), f"{ours.peak_gb:.1f}" if ours.peak_gb else ""]
    if not (row.peer and python_of(row.peer, options)):
        return [*cells, "", "", "", ""]
    peer = measure(row.peer, options)
    return [*cells, row.peer_name, f"{peer.seconds:.0f}", speed(peer), f"{ours.rate / peer.rate:.2f}x"]


def card() -> str:
    """Asked of another process, so that this one holds none of its memory."""
    code = "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else 'CPU')"
    return subprocess.check_output([sys.executable, "-c", code], text=True).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="+", choices=ROWS, metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--home", type=Path, default="outputs/benchmarks", help="where models and data are kept")
    parser.add_argument("--set", action="append", default=[], metavar="OVERRIDE", help="for sweeper; may be repeated")
    parser.add_argument("--unsloth-python", help="an interpreter that has Unsloth and flash-attn; else it is left out")
    parser.add_argument("--llama-factory-python", help="an interpreter that has LLaMA-Factory and sweeper")
    options, arguments = parser.parse_known_args()
    if "llama-factory" in options.rows and not options.llama_factory_python:
        parser.error("the row llama-factory needs --llama-factory-python")
    options.arguments = arguments
    options.home.mkdir(parents=True, exist_ok=True)
    device = card()
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|", flush=True)
    for name in options.rows:
        print(f"| {' | '.join([f'`{name}`', device, *cells_of(ROWS[name], options)])} |", flush=True)


if __name__ == "__main__":
    main()

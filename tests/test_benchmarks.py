"""The benchmarks still run. A GPU's minutes are too dear to find that out there."""

import re
import runpy
import subprocess
import sys

import pytest
from command import ROOT, environment, run


def table(home, *arguments):
    """Each row's cells, by column."""
    command = sys.executable, "-m", "benchmarks", f"--home={home}", *arguments
    done = subprocess.run(command, cwd=home, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    columns, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in done.stdout.splitlines())
    assert f"| {' | '.join(columns)} |" in (ROOT / "docs/benchmarks.md").read_text()
    return [dict(zip(columns, row, strict=True)) for row in rows]


def number(cell):
    return float(re.match(r"[\d,.]+", cell)[0].replace(",", ""))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "steps"), [("gemma-known", 12), ("gemma-setups", 12), ("grpo-script", 4)])
def test_an_everyday_row_is_compared_with_its_peer(tmp_path, name, steps):
    (row,) = table(tmp_path, name, "--tiny", f"--steps={steps}")
    assert number(row["Ratio"]) == pytest.approx(number(row["Speed"]) / number(row["Its speed"]), abs=0.02)


@pytest.mark.slow
def test_a_row_trains_under_its_own_setup(tmp_path):
    shape = {"vocab_size": 1010, "num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16}
    workload = "model=tiny", "adapter.rank=4", *(f"model.shape.{key}={size}" for key, size in shape.items())
    on_a_cpu = "precision=fp32", "fusion=all", "attention=sdpa", "graphs=none"
    command = sys.executable, "-m", "benchmarks.sft", "short", *workload, *on_a_cpu
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert re.search(r'"rate": \d+', done.stdout), done.stderr


def test_the_docs_show_only_rows_that_can_be_measured():
    shown = re.findall(r"^\| `([\w-]+)` \| (?:H\d00|CPU)", (ROOT / "docs/benchmarks.md").read_text(), re.M)
    assert shown
    assert set(shown) <= runpy.run_path(str(ROOT / "benchmarks/rows.py"))["ROWS"].keys()


@pytest.mark.parametrize("experiment", ["options", "small_card"])
def test_a_preset_composes(experiment):
    assert "qwen3" in run(f"+experiment={experiment}", "--cfg", "job").stdout

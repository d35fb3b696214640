"""The benchmarks that reach into the package still run. A GPU's minutes are too dear to find that out there."""

import re
import runpy
import subprocess
import sys

import pytest
from command import ROOT, environment

import sweeper

pytestmark = pytest.mark.slow


def test_the_trainers_benchmark(lab, monkeypatch, capsys):
    tuned = "batching=packed", "fusion=all"
    lab.sweep("model=llama", *tuned, *(f"baseline.{option}" for option in tuned))
    monkeypatch.setattr("sys.argv", ["benchmark-trainer.py", str(lab.folder.path)])
    runpy.run_path(str(ROOT / "scripts/benchmark-trainer.py"))
    assert re.search(r"the start-up check: [\d.]+ s.*with the mixin: [\d,]+ tokens/s", capsys.readouterr().out, re.S)


def test_a_row_trains_under_its_own_setup_and_under_that_of_an_unaided_search(tmp_path, monkeypatch, capsys):
    pytest.importorskip("trl")
    shape = {"vocab_size": 1010, "num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16}
    workload = "model=tiny", "adapter.rank=4", *(f"model.shape.{key}={size}" for key, size in shape.items())
    by_hand = "precision=fp32", "fusion=all", "attention=sdpa", "graphs=none"
    quick = "search.moves=[[fusion\\=optimizer]]", "timing.seconds=0", "timing.rematch_seconds=0"
    setups, with_winner = [], sweeper.with_winner
    monkeypatch.setattr(sweeper, "with_winner", lambda *args: setups.append(args[1].setup) or with_winner(*args))
    monkeypatch.setattr("sys.argv", ["benchmark-sft.py", "short", f"--search={tmp_path}", *workload, *by_hand, *quick])
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    runpy.run_path(str(ROOT / "scripts/benchmark-sft.py"))

    assert [(setup.packed, setup.fusion.loss) for setup in setups] == 2 * [(True, True), (False, False)]
    assert setups[1] == sweeper.load_winner(tmp_path / "short").setup
    printed = capsys.readouterr().out
    _, _, own, searched = (int(rate.replace(",", "")) for rate in re.findall(r"short: ([\d,]+) tokens/s", printed))
    assert float(re.search(r"([\d.]+)% of the row's", printed)[1]) == pytest.approx(100 * searched / own, abs=0.1)


def test_the_everyday_benchmark(tmp_path):
    script = ROOT / "scripts/benchmark-everyday.py"
    command = sys.executable, script, "gemma", "run", "again", "setups", "--tiny", "--steps=12", f"--models={tmp_path}"
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(re.findall(r"s in all; first step", done.stdout)) == 2
    assert len(re.findall(r"tokens/s \(standard error", done.stdout)) == 8

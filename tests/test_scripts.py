"""The benchmarks that reach into the package still run. A GPU's minutes are too dear to find that out there."""

import re
import runpy

from command import ROOT


def test_the_trainers_benchmark(lab, monkeypatch, capsys):
    tuned = "batching=packed", "fusion=all"
    lab.sweep("model=llama", *tuned, *(f"baseline.{option}" for option in tuned))
    monkeypatch.setattr("sys.argv", ["benchmark-trainer.py", str(lab.folder.path)])
    runpy.run_path(str(ROOT / "scripts/benchmark-trainer.py"))
    assert re.search(r"the start-up check: [\d.]+ s.*with the mixin: [\d,]+ tokens/s", capsys.readouterr().out, re.S)

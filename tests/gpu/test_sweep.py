"""One whole sweep from the command line, with the best known setup."""

import pytest
from command import report_in, run
from lab import row

TUNED = "batching=packed", "attention=cudnn", "kernels=liger-all", "fusion=all", "checkpointing=partial", "budget=4k"
SHAPE = "num_hidden_layers=2", "hidden_size=512", "intermediate_size=1024", "num_attention_heads=8", "vocab_size=32000"


def test_the_tuned_setup_is_equivalent(tmp_path):
    pytest.importorskip("liger_kernel")
    workload = "model=qwen3-4b", *(f"model.shape.{key}" for key in SHAPE), "data=benchmark", "data.max_length=5000"
    quick = "step_tokens=8192", "timing.steps=1", "timing.seconds=0", "timing.rematch_seconds=0"
    baseline = (f"baseline.{option}" for option in TUNED)  # which saves a cell and its twin
    done = run("device=cuda", *workload, *quick, *TUNED, *baseline, f"hydra.sweep.dir={tmp_path}")
    assert done.returncode == 0, done.stdout + done.stderr
    report = report_in(tmp_path)
    cell = row(report)
    assert (cell.id, cell.verdict, cell.logic) == (report.winner, "equivalent", "passed")
    proofs = " ".join(cell.proofs)
    assert all(words in proofs for words in ("cuDNN took", "Liger replaced", "add in place", "were recomputed"))
    assert 0 < cell.peak_memory_gb < 10

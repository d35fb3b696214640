"""The worked examples."""

import pytest
import torch
from lab import QUICK, row, rows

from sweeper.launch import stages
from sweeper.report import wording


@pytest.fixture
def example(lab, monkeypatch):
    """Layers are traced, but no code is generated for them, which is slow and has its own tests."""
    monkeypatch.setattr("lab.QUICK", [word for word in QUICK if not word.startswith("step_tokens")])

    def sweep(name, *overrides, compiles=True):
        torch.compiler.reset()
        stance = {"force_backend": "aot_eager"} if compiles else {"stance": "force_eager"}
        with torch.compiler.set_stance(**stance):
            lab.sweep(f"+experiment={name}", *overrides)
        return stages.judged(lab.folder, lab.manifest).workloads

    return sweep


def verdicts(workload):
    return {cell.name: cell.verdict for cell in workload.cells if cell.name and cell.status == "ok"}


def test_compile_check(example, lab):
    short, long = example("compile_check", "task.width=32", "task.depth=1", "shrink=256")
    assert (verdicts(short), verdicts(long)) == (
        {"eager": "equivalent", "compiled": "equivalent"},
        {"at_32k": "equivalent", "at_48k": "equivalent"},
    )
    assert any(proof.startswith("compile:") for proof in row(short, "compile=layers").proofs)
    distances = (lab.folder.cell(short.baseline).distances).read_text()
    assert "feedback.weight" in distances
    assert "embed_tokens" not in short.cell(short.baseline).errors.worst_tensor


@pytest.mark.slow
def test_fixed_point(example):
    (workload,) = example("fixed_point", "step_tokens=4800")
    assert verdicts(workload) == dict.fromkeys(["eager", "compiled", "bf16"], "equivalent") | {"drowned": "different"}
    assert "the cosine with fp32 is" in row(workload, role="control").reason
    assert "iterations/s" in wording.conclusion(workload)


@pytest.mark.slow
def test_gpt2_exact(example):
    (workload,) = example("gpt2_exact", "model.shape.hidden_size=8", compiles=False)
    exact = {cell.name: cell.bit_exact for cell in rows(workload, "deterministic=true") if cell.status == "ok"}
    assert exact == {"fp32": True, "fp16": True, "bf16": True}

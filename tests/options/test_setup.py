"""Whole setups: each option takes effect and computes the reference's step, or says why it cannot."""

import pytest
from lab import GLOBAL, SHAPES, row, rows


@pytest.mark.parametrize("name", SHAPES)
def test_setups_match_the_reference_on_each_architecture(lab, name):
    workload = lab.sweep(f"model={name}", "precision=fp32,bf16", "checkpointing=above", "budget=200", "attention=eager")
    assert [(cell.status, cell.verdict, cell.logic) for cell in workload.cells if cell.competes] == [
        ("ok", "equivalent", "passed")
    ] * 3
    assert row(workload, "precision=fp32").errors.grad < 1e-5 < row(workload, "precision=bf16").errors.grad


def test_options_that_cannot_act_here_say_why(lab):
    workload = lab.sweep("model=gemma", "precision=tf32,fp32", "kernels=liger,none", "attention=sdpa")
    assert {(cell.status, cell.reason) for cell in rows(workload)} == {
        ("unsupported", "Liger needs a GPU"),
        ("unsupported", "TF32 needs a GPU"),
        ("unsupported", "sdpa cannot compute this model's attention"),
    }
    assert workload.cell(workload.winner).options["attention"] == "eager"


ARCHITECTURES = ["llama", "qwen3", "qwen3.5", "gemma", "gpt2", "moe"]
# Each setup, and the words with which it must prove that it acted.
SETUPS = {
    "batching=packed": "left its neighbours' losses unchanged",
    "batching=packed attention=eager": "left its neighbours' losses unchanged",
    "checkpointing=partial budget=150": "layer calls were recomputed",
    "checkpointing=selective": "layer calls were recomputed",
    "fusion=loss": "made in the forward pass",
    "fusion=optimizer": "step in one kernel",
    "fusion=lora-uncast": "take their input uncast",
    "fusion=lora": "add in place",
    "batching=packed fusion=all checkpointing=partial budget=150 precision=bf16": "add in place",
}


def sweep_setups(lab, setups, *overrides):
    named = {str(index): {"use": setup.split()} for index, setup in enumerate(setups)}
    lab.option("experiment", "listed", {"setups": named}, GLOBAL)
    return lab.sweep("+experiment=listed", "check.logic=all", *overrides)


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.slow
def test_each_option_acts_and_matches_the_reference(lab, name):
    workload = sweep_setups(lab, SETUPS, f"model={name}")
    for cell in rows(workload):
        setup, proof = list(SETUPS.items())[int(cell.name)]
        assert (cell.verdict, cell.logic) == ("equivalent", "passed"), (setup, cell.reason)
        assert any(proof in line for line in cell.proofs), (setup, cell.proofs)
        assert (cell.padding == 0) or "packed" not in setup


def test_what_needs_a_gpu_says_so(lab):
    setups = [f"attention={name}" for name in ("flash", "cudnn", "flex", "flash2")]
    setups += ["kernels=liger-all", "kernels=fla", "precision=fp8"]
    workload = sweep_setups(lab, setups, "model=qwen3.5")
    assert {(cell.status, cell.reason.endswith("needs a GPU")) for cell in rows(workload)} == {("unsupported", True)}

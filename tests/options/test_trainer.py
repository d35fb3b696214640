"""Hugging Face's trainers as cells."""

import pytest
from lab import row, rows


@pytest.mark.slow
def test_stock_trainers_are_cells_that_go_through_the_same_checks(lab):
    workload = lab.sweep("trainer=stock,sft", "precision=fp32,bf16", "batching.size=2")
    found = [(cell.verdict, cell.logic, cell.options["batching"]) for cell in rows(workload)]
    assert found == [("equivalent", "passed", "fixed")] * 4, [cell.reason for cell in rows(workload)]
    proofs = row(workload, "trainer=sft", "precision=bf16").proofs
    assert "trainer: SFTTrainer ran each micro-batch, with checkpointing" in proofs
    assert "has no compiled layers" in row(lab.sweep("trainer=stock", "compile=layers")).reason

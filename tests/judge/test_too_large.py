"""When no setup fits. The peak is made to grow with the tokens of a forward pass, as it does on a GPU."""

import pytest

from sweeper.cell import memory
from sweeper.records import Memory
from sweeper.workloads.applied import AppliedSetup


@pytest.fixture
def sweep(lab, monkeypatch):
    """A cell needs 1 GB, and one more for each hundred tokens of its largest micro-batch."""
    sizes, own = [], AppliedSetup.batch_of
    monkeypatch.setattr(AppliedSetup, "batch_of", lambda self, tokens: sizes.append(tokens) or own(self, tokens))
    monkeypatch.setattr(memory, "reset_peak", lambda _: sizes.clear())
    monkeypatch.setattr(memory, "peak", lambda _: Memory(1 + max(sizes) / 100, None))
    return lambda *overrides: lab.sweep("model=llama", *overrides)


def test_the_advised_length_fits(sweep):
    report = sweep("select.memory_gb=2", "data.max_length=300")
    length, advice = report.longest_that_fits, report.warnings[0]
    assert (report.winner, 90 <= length <= 100) == (None, True)
    assert f"one of {length} would fit: data.max_length={length} budget={length}" in advice
    assert all(remedy in advice for remedy in ("+experiment=auto", "quantization=nf4", "select.memory_gb="))
    assert not [cell for cell in report.cells if "sizing" in cell.roles]
    followed = sweep("select.memory_gb=2", f"data.max_length={length}", f"budget={length}")
    assert (bool(followed.winner), followed.longest_that_fits) == (True, None)
    assert not any("No setup fits" in warning for warning in followed.warnings)


def test_a_model_that_is_too_large_by_itself(sweep):
    report = sweep("select.memory_gb=0.5", "adapter=full")
    assert report.longest_that_fits == 0
    assert all(words in report.warnings[0] for words in ("no shorter one would fit", "adapter=lora", "adamw-8bit"))


def test_a_budget_that_is_too_large(sweep):
    assert "fits alone: try budget=300" in sweep("select.memory_gb=4.2", "data.max_length=300").warnings[0]

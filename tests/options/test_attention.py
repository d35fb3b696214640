"""Attention backends."""

import pytest
import torch
from probes import example

from sweeper.errors import Unsupported


def test_flex_attention_may_not_fall_back_to_eager(lab):
    """A CPU has no backward pass for it, so this stops at the forward one."""
    torch.compiler.reset()
    with torch.compiler.set_stance("force_eager"):
        training, _ = lab.build("attention=flex")
    with pytest.raises(Unsupported, match="fell back to eager"):
        training.applied.changes["attention"].prove_step()
    with torch.compiler.set_stance(force_backend="eager"), torch.no_grad():
        training.applied.loss([example(20)], 1)
    assert training.applied.changes["attention"].prove_step()[0].startswith("compile: flex attention ran as")

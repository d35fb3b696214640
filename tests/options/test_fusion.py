"""The fused loss."""

import pytest
from lab import row


@pytest.mark.parametrize("overrides", [["adapter=full"], ["adapter.targets=[q_proj,lm_head]"]])
def test_the_fused_loss_trains_the_head_too(lab, overrides):
    cell = row(lab.sweep("model=gemma", "fusion=all", *overrides))
    assert (cell.verdict, cell.logic) == ("equivalent", "passed"), cell.reason

"""Optimizers other than AdamW."""

import pytest
import torch
from lab import row


def test_muon_takes_the_layers_matrices_and_adamw_the_rest(lab):
    training, _ = lab.build("optimizer=muon", "adapter=full")
    by_kind = {type(optimizer): optimizer.param_groups[0]["params"] for optimizer in training.optimizers}
    assert len(by_kind[torch.optim.Muon]) == 2 * 7
    assert sorted(weight.ndim for weight in by_kind[torch.optim.AdamW]) == [1] * 5 + [2] * 2


@pytest.mark.parametrize(
    "overrides", [["optimizer=muon"], ["optimizer._target_=torch.optim.SGD", "+optimizer.args.momentum=0.9"]]
)
@pytest.mark.slow
def test_other_optimizers_pass_the_update_check_and_can_fail_it(lab, overrides):
    workload = lab.sweep(*overrides, "adapter=full", "precision=bf16,bf16-pure", "optimizer.lr=1e-4")
    assert row(workload, "precision=bf16").verdict == "equivalent"
    assert row(workload, "precision=bf16-pure").diagnosis.check == "update"

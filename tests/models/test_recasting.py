"""Full fine-tuning keeps no second copy of the weights."""

import pytest
import torch
from jobs import Job, bare, winner
from lab import rows
from probes import PeakBytes, example

from sweeper.kernels import recast
from sweeper.kernels.checks import relative_error

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 8}


def casts_held(model, work):
    """The most that 16-bit tensors shaped as the model's matrices took at once, as a share of a whole copy."""
    matrices = [weight for weight in model.parameters() if weight.ndim == 2]
    shapes = {weight.shape for weight in matrices}
    with PeakBytes(lambda tensor: tensor.dtype is not torch.bfloat16 or tensor.shape not in shapes) as mode:
        work()
    return mode.peak / (2 * sum(map(torch.numel, matrices)))


@pytest.mark.parametrize(
    ("overrides", "copied"),
    [("checkpointing=full", False), ("checkpointing=none fusion=casts", False), ("checkpointing=none", True)],
)
def test_in_a_cell(lab, overrides, copied):
    shape = (f"model.shape.{key}={value}" for key, value in WIDE.items())
    training, _ = lab.build("model=llama", *shape, "adapter=full", "precision=bf16", *overrides.split())
    share = casts_held(training.applied.model, lambda: training.backward([[example(5)]]))
    assert share > 0.9 if copied else share < 0.25


def test_in_a_trainer(tmp_path):
    bf16 = winner(precision={"dtype": "bf16"}, checkpointing={"mode": "full"})
    trainer = Job(lambda: bare(**WIDE), arguments={"max_steps": 1}).build(tmp_path, bf16)
    assert casts_held(trainer.model, trainer.train) < 0.25


def test_it_is_equivalent(lab):
    report = lab.sweep("model=qwen2", "adapter=full", "precision=bf16,fp16", "fusion=casts", "check.logic=all")
    assert [(cell.verdict, cell.logic) for cell in rows(report)] == [("equivalent", "passed")] * 2


def test_the_kernel_matches_its_plain_form():
    inputs = [torch.randn(shape) for shape in ((2, 5, 8), (6, 8), (6,))]
    assert relative_error(recast.Linear.apply, recast.plain, inputs) < 1e-6

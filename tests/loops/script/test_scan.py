"""Choosing the steps that cells check and time."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from sweeper.loops.script.scan import FEWEST_STEPS, Scan

TRAINER = SimpleNamespace(
    args=SimpleNamespace(gradient_accumulation_steps=2, seed=0), state=SimpleNamespace(max_steps=40)
)


def test_the_timed_steps_are_like_the_mean_step_although_lengths_have_a_long_tail():
    lengths = np.random.default_rng(0).lognormal(5, 1, 80).astype(int) + 2
    steps = Scan.of(TRAINER, [{"input_ids": torch.ones(1, length)} for length in lengths]).steps(1024, 3)
    timed = np.array([len(batch) for step in steps.timed for batch in step])
    assert (timed**2).sum() / timed.sum() == pytest.approx((lengths**2).sum() / lengths.sum(), rel=0.2)
    assert len(steps.check[0]) == lengths.max()


def test_of_large_images_cells_read_only_the_first_few_steps(monkeypatch):
    monkeypatch.setattr("sweeper.loops.script.scan.CHOICE_NUMBERS", 1000)
    scan = Scan.of(TRAINER, [{"pixel_values": torch.zeros(1, 3, 16, 16)}] * 80)
    assert len(scan.items) == 2 * FEWEST_STEPS

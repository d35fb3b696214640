"""Seeded random values."""

import pytest
import torch

from sweeper.kernels import noise

CPU = torch.device("cpu")


def test_seeded_values_have_the_spread_asked_for_and_no_pattern():
    a, b = (noise.normal(key, torch.Size((400, 500)), 0.02, CPU).double() for key in "ab")
    assert a.std().item() == pytest.approx(0.02, rel=0.01)
    assert abs(a.mean()) < 2e-4
    assert abs((a * b).mean()) < 0.01 * 0.02**2
    assert torch.linalg.matrix_norm(a, 2) < 1.05 * 0.02 * (400**0.5 + 500**0.5)

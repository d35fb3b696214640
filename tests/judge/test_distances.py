"""Distances between sketches."""

import numpy as np
import pytest

from sweeper.judge import distances
from sweeper.records.sketches import Sketches


@pytest.mark.parametrize("scale", [1e-30, 1e-19, 1, 1e25])
def test_distances_hold_at_any_scale_that_fp32_can(scale):
    def of(*values):
        return Sketches(1.0, np.ones(1), {"w": np.float32(scale) * np.array(values, np.float32)}, {"w": 2})

    found = distances.measure(of(3, 4.5), of(3, 4), [])
    assert (found.norms[0] / scale, found.gaps[0] / scale) == pytest.approx((5, 0.5), rel=1e-5)

"""Checking that a cell repeats itself bit for bit."""

import os

import pytest
from lab import rows

from sweeper.report import wording


@pytest.mark.slow
def test_a_run_that_does_not_repeat_itself_is_reported(lab):
    workload = lab.sweep("deterministic=true,false", "kernels.patch=patches.honest_norm,patches.faint_noise")
    exact = {cell.overrides[-1]: cell.bit_exact for cell in rows(workload, "deterministic=true")}
    assert exact == {"kernels.patch=patches.honest_norm": True, "kernels.patch=patches.faint_noise": False}
    assert sum("in speed" in finding and "it-exact" in finding for finding in wording.findings(workload)) == 2
    assert os.environ.pop("CUBLAS_WORKSPACE_CONFIG") == ":4096:8"

"""Checking a kernel against its reference implementation."""

import pytest
import torch

from sweeper.kernels.checks import KernelChecks


def test_a_kernel_with_a_wrong_backward_pass_departs_from_its_reference_implementation():
    checks = KernelChecks()
    checks.recording = True
    checks.run("honest", torch.sin, torch.sin, torch.randn(99).bfloat16())
    checks.run("faulty", lambda x: 0.9 * x.sin() + 0.1 * x.sin().detach(), torch.sin, torch.randn(99).bfloat16())
    checks.compare()
    assert checks.errors["honest"] < 0.01
    assert checks.errors["faulty"] == pytest.approx(0.1, abs=0.01)

"""The GPU tests of our Triton kernels, in Triton's interpreter. It has to be chosen before Triton is imported."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def test_the_kernels_and_the_layers_that_they_are_put_in():
    pytest.importorskip("triton")
    files = [Path(__file__).parents[1] / "gpu" / name for name in ("test_triton.py", "test_fused_layers.py")]
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *files], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout
    assert "skipped" not in done.stdout

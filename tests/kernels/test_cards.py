"""Every Triton kernel compiles for the cards that people own, and fits their shared memory. It needs no GPU."""

import json
import os
import subprocess
import sys

import pytest
from command import environment

# The most that one block can have, in KiB, from the CUDA C++ Programming Guide's table of compute capabilities.
SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_KIB)
def test_every_kernel_fits(capability):
    env = {name: value for name, value in environment().items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, "-m", "cross_compile", str(capability)], env=env, capture_output=True)
    assert not done.returncode, os.fsdecode(done.stderr)
    shared_bytes = json.loads(done.stdout)
    assert not {launch: size for launch, size in shared_bytes.items() if size >= 1024 * SHARED_KIB[capability]}

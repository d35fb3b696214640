import re
from importlib import import_module
from pathlib import Path

import pytest

from sweeper.cell.profile import MATMUL, our_kernels


def test_every_kernel_that_we_launch_counts_as_ours_and_as_nothing_else():
    pytest.importorskip("triton")
    launched = set()
    for path in Path(import_module("sweeper.kernels.triton").__file__).parent.glob("[a-z]*.py"):
        import_module(f"sweeper.kernels.triton.{path.stem}")
        launched |= set(re.findall(r"\b(_\w+)\[.+\]\(", path.read_text()))
    assert {"_forward", "_sum_rows", "_swiglu"} <= launched <= our_kernels()
    assert not any(map(MATMUL.search, our_kernels()))

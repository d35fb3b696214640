import os

import pytest
import torch

from sweeper.kernels import card

SLOWEST = ("test_tune.py", "test_run.py", "test_sweep.py::test_the_tuned", "test_options.py::test_an_option_acts")


def pytest_collection_modifyitems(items):
    """Start the slowest tests first, each beside a quick one, since a test process takes two at a time."""
    slow = [item for name in SLOWEST for item in items if f"tests/gpu/{name}" in item.nodeid]
    others = [item for item in items if item not in slow]
    if all("tests/gpu/" in item.nodeid for item in items) and len(others) >= len(slow):
        items[:] = [item for test in slow for item in (test, others.pop())] + others


@pytest.fixture(autouse=True, scope="session")
def _needs_a_gpu():
    if not (torch.cuda.is_available() or os.environ.get("TRITON_INTERPRET")):
        pytest.skip("needs a GPU, and to be run by itself: scripts/test-gpu")


@pytest.fixture(autouse=True)
def _may_need_ampere(request):
    if request.node.get_closest_marker("ampere") and torch.cuda.is_available() and card.of().before_ampere:
        pytest.skip("needs bf16 or flash attention")

import os

import pytest
import torch


@pytest.fixture(autouse=True, scope="session")
def _needs_a_gpu():
    if not (torch.cuda.is_available() or os.environ.get("TRITON_INTERPRET")):
        pytest.skip("needs a GPU, and to be run by itself: scripts/test-gpu")

import gc
import os
import tempfile

import pytest
from hypothesis import settings

# Two test processes and their workers share the cores; more threads only fight over them.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"  # scalar code builds sooner, and these models are tiny
os.environ["HF_MODULES_CACHE"] = tempfile.mkdtemp(prefix="sweeper-tests-")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    if not all("tests/gpu" in argument for argument in config.args):  # the other tests expect a machine without a GPU
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture
def lab(tmp_path):
    from lab import Lab

    return Lab(tmp_path)


def pytest_sessionfinish():
    gc.unfreeze()  # workers that ran in this process froze it, and Triton reports what is left as leaked

import compileall
import gc
import multiprocessing
import os
import signal
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import settings

# Two test processes and their workers share the cores; more threads only fight over them.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"  # scalar code builds sooner, and these models are tiny
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"] = "16384"  # each shape of a bf16 matmul is compiled once per process
os.environ["HF_MODULES_CACHE"] = tempfile.mkdtemp(prefix="sweeper-tests-")
os.environ["TORCH_EXTENSIONS_DIR"] = tempfile.mkdtemp(prefix="sweeper-tests-")
gc.set_threshold(100_000)  # imports, Hydra and dynamo make millions of objects, and little garbage

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    # Under PYTHONDONTWRITEBYTECODE, every process that a test starts would compile the package anew.
    compileall.compile_dir(Path(__file__).parents[1] / "sweeper", quiet=1)
    if not all("tests/gpu" in argument for argument in config.args):  # the other tests expect a machine without a GPU
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session", autouse=True)
def _finished_cells(tmp_path_factory):
    """Name the folder through which the labs of this run share cells, whichever process they are in."""
    base = tmp_path_factory.getbasetemp()
    shared = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "finished-cells"
    with mock.patch.dict(os.environ, SWEEPER_TEST_CELLS=str(shared)):
        yield


@pytest.fixture(autouse=True)
def _own_environment():
    """transformers 4 notes `torch_compile` in the environment, which would compile every later test's trainer."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def nothing_remembered(tmp_path):
    """No earlier run has left a winner in the cache."""
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(tmp_path / "cache")):
        yield


@pytest.fixture
def lab(tmp_path, request):
    from lab import Lab

    return Lab(tmp_path, reuse="monkeypatch" not in request.fixturenames)  # a cell's id knows nothing of such patches


@pytest.fixture
def run_here(tmp_path, monkeypatch, capfd):
    """Like `command.run` in `tmp_path`, but this process drives and prepares. Cells still get real processes."""
    from command import environment
    from lab import prepare_here

    from sweeper.cli import main

    def run(*arguments):
        capfd.readouterr()
        return subprocess.CompletedProcess(arguments, main(list(map(str, arguments))), *capfd.readouterr())

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("sweeper.commands.sweep.prepare", prepare_here)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def forked_ranks():
    """Fork ranks from a server that has imported torch and transformers, which saves each rank five seconds."""
    context = multiprocessing.get_context("forkserver")
    workers = ["sweeper.worker.main", "sweeper.cell.measure", "sweeper.loops.task.build", "sweeper.workloads.causal_lm"]
    context.set_forkserver_preload([*workers, "transformers.models.llama.modeling_llama"])
    with mock.patch("sweeper.runtime.process.multiprocessing", SimpleNamespace(get_context=lambda _: context)):
        yield


def pytest_sessionfinish():
    gc.unfreeze()  # workers that ran in this process froze it, and Triton reports what is left as leaked

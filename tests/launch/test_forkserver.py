"""The fork server, with small modules in the place of a worker."""

import gc
import os
import signal
import time

import psutil
import pytest
from command import environment, wait_for
from lab import TASK

from sweeper.launch import forkserver
from sweeper.launch.driver import drive
from sweeper.launch.local import LocalLauncher, early_fork_server
from sweeper.records import PrepareRequest

REPORTS = "import os, sys, numpy; print(sys.argv[1:], os.environ['CARD'], 'torch' in sys.modules, numpy.random.rand())"
LINGERS = (
    "import subprocess, time; print(subprocess.Popen(['sleep', '99'], start_new_session=True).pid); time.sleep(99)"
)


@pytest.fixture(scope="module")
def fork(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forks")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", f"{folder}{os.pathsep}{environment()['PYTHONPATH']}")
        server = forkserver.ForkServer()

    def run(code):
        (module := folder / f"module{time.monotonic_ns()}.py").write_text(code)
        log = module.with_suffix(".log")
        return forkserver.fork(server.address, [module.stem, "a b"], {"CARD": "7"}, log, bool), log

    return run


@pytest.mark.slow
def test_a_worker_gets_its_arguments_its_variables_and_random_numbers_of_its_own(fork):
    runs = [fork(REPORTS) for _ in range(2)]
    assert [worker.wait() for worker, _ in runs] == [0, 0]
    first, second = (log.read_text() for _, log in runs)
    assert first.startswith("['a b'] 7 True 0.")
    assert first != second


@pytest.mark.parametrize(("code", "status"), [("1 / 0", 1), ("import os; os.kill(os.getpid(), 11)", -signal.SIGSEGV)])
def test_its_exit_status_comes_back(fork, code, status):
    worker, log = fork(code)
    assert worker.wait() == status
    assert ("ZeroDivisionError" in log.read_text()) is (status == 1)


@pytest.mark.parametrize("ending", ["it is killed", "its supervisor goes"])
def test_nothing_outlives_it(fork, ending):
    worker, log = fork(LINGERS)
    while not log.read_text().endswith("\n"):
        time.sleep(0.01)
    family = [psutil.Process(pid) for pid in (worker.pid, int(log.read_text()))]
    assert worker.poll() is None
    if ending == "it is killed":
        os.killpg(worker.pid, signal.SIGKILL)
        assert worker.wait() == -signal.SIGKILL
    else:
        worker.replies.close()
    assert psutil.wait_procs(family, timeout=30)[1] == []


@pytest.mark.parametrize("answers", [True, False])
@pytest.mark.slow
def test_a_sweep_forks_its_cells_or_says_that_it_could_not(lab, answers, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    lab.plan("model=llama")
    before = psutil.Process().children()
    launcher = LocalLauncher(lab.folder, lab.manifest.settings.launcher, [], forkserver.ForkServer())
    (server,) = set(psutil.Process().children()) - set(before)
    if not answers:
        server.kill()
    drive(lab.folder, lab.manifest, launcher)
    assert lab.report().winner
    logs = [lab.folder.cell(cell.id).log.read_text() for cell in lab.manifest.cells]
    assert ["did not answer" not in log for log in logs] == [answers] * 2
    del launcher
    gc.collect()
    assert not server.is_running()


def started_early(lab, *overrides, dry_run=False):
    asked = lab.ask(*overrides)
    return early_fork_server(PrepareRequest(asked.requests, asked.settings, str(lab.path), [], dry_run))


def test_a_server_that_starts_before_the_sweep_is_planned_has_its_variables(lab):
    before, server = psutil.Process().children(), started_early(lab, "+env.CARD=seven")
    assert server
    (process,) = set(psutil.Process().children()) - set(before)
    assert wait_for(process.environ)["CARD"] == "seven"


def test_none_starts_that_no_cell_would_use(lab):
    assert not started_early(lab, dry_run=True)
    assert not started_early(lab, "launcher=slurm")
    assert not started_early(lab, TASK)

"""Tuning a script in a second per start: its processes are forked from a server that has done the imports.

The hook, the takeover, the plan and the judge are the real ones. loops/script/test_command_line.py starts real ones.
"""

import atexit
import gc
import io
import multiprocessing
import os
import runpy
import sys
import tempfile
from contextlib import ExitStack, chdir, contextmanager, redirect_stderr
from functools import partial
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import psutil
import torch
from command import environment, report_in

from sweeper import hook
from sweeper.hook import startup
from sweeper.records import Folder

EXAMPLES = Path(__file__).parents[2] / "examples"
QUICK = ["timing.seconds=0", "timing.steps=1", "timing.rematch_seconds=0"]
TRAIN = Path(__file__).with_name("train.py")
TUNED = ["batching=packed", "fusion=all", "checkpointing=partial", "budget=100"]
PRELOADED = ["sweeper.loops.script.survey", "sweeper.cell.measure", "sweeper.loops.script.cell_run", "train", "tuning"]
PRELOADED += ["transformers.models.llama.modeling_llama", "transformers.models.auto.processing_auto"]
PRELOADED += ["peft.tuners.lora.bnb"]  # and with it bitsandbytes, which PEFT imports as it adapts a model
SERVER = forkserver.ForkServer()  # of its own, since other tests start the usual one with other imports
SERVER.set_forkserver_preload(PRELOADED)


class Forked(psutil.Process):
    """As much of `psutil.Popen` as a worker uses, for `python SCRIPT ARGUMENTS`, or `torchrun` of two ranks."""

    def __init__(self, command, env, cwd, stdin=None, preexec_fn=None):
        context = multiprocessing.get_context("forkserver")
        started, starting = context.Pipe()
        self.child = context.Process(target=_start, args=(command, dict(env), str(cwd), preexec_fn, starting))
        with (
            mock.patch.dict(os.environ, environment()),
            mock.patch.object(forkserver, "connect_to_new_process", SERVER.connect_to_new_process),
        ):
            self.child.start()
        starting.close()
        started.recv()
        super().__init__(self.child.pid)

    def poll(self):
        return self.child.exitcode

    def wait(self):
        self.child.join()
        return self.child.exitcode


def _start(command, env, cwd, preexec_fn, starting):
    gc.freeze()  # a collection would copy every page that it shares with the server
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    tempfile.tempdir = None
    if preexec_fn:
        preexec_fn()
    multiprocessing.set_start_method("fork", force=True)  # as in a fresh process, for a data loader's workers
    order = hook.current_order()
    log = Folder(Path(order.folder)).cell(order.cell_id).log if isinstance(order, hook.CellRun) else "log.txt"
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), stream)
    if isinstance(order, hook.CellRun):
        os.open(order.marker, os.O_RDONLY)  # torch is here before the hook, which the worker must not see
    starting.send(None)
    {"python": _as_python, "torchrun": _as_torchrun}[command[0]](command[1:], {})


def _as_python(arguments, env):
    os.environ.update(env)
    atexit._clear()
    startup.install()
    sys.argv = arguments
    try:
        runpy.run_path(arguments[0], run_name="__main__")
    except Exception:
        sys.excepthook(*sys.exc_info())
        sys.exit(1)
    finally:
        atexit._run_exitfuncs()  # which a forked process would skip


def _as_torchrun(arguments, env):
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    env |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    start = partial(multiprocessing.get_context("fork").Process, target=_as_python)
    ranks = [start(args=(arguments, env | {"RANK": rank, "LOCAL_RANK": rank})) for rank in "01"]
    for rank in ranks:
        rank.start()
    while not any(codes := [rank.exitcode for rank in ranks]) and None in codes:
        wait([rank.sentinel for rank in ranks if rank.exitcode is None], timeout=1)
    for rank in ranks:
        rank.kill()
    sys.exit(next(filter(None, codes), 0))


@contextmanager
def forking(home, popen=Forked):
    """In this block, `sweeper.cli.main` works in `home`, drives its cells itself, and forks their commands."""
    from lab import InProcess

    from sweeper.worker.prepare import prepare_all

    patches = {
        "sweeper.loops.script.command.psutil.Popen": popen,
        "sweeper.launch.survey.prepare_in": lambda scratch, order: prepare_all(order, scratch),
        "sweeper.launch.survey.LocalLauncher": lambda folder, *_: InProcess(folder, goes_on=False),
        "sweeper.commands.sweep.LocalLauncher": lambda folder, *_: InProcess(folder),
        "sweeper.commands.sweep.signal": mock.Mock(),
    }
    with ExitStack() as stack:
        stack.enter_context(chdir(home))
        stack.enter_context(mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"))
        for name, replacement in patches.items():
            stack.enter_context(mock.patch(name, replacement))
        yield


def tune(home, script, *overrides, arguments=(), out="out", launcher="python"):
    """The exit status of `sweeper tune`."""
    from sweeper.cli import main

    with forking(home):
        return main(["tune", *QUICK, f"hydra.sweep.dir={out}", *overrides, "--", launcher, str(script), *arguments])


def make_winner(folder, *overrides):
    """Make the candidate with these overrides the fastest, since no test may rest on real speeds."""
    from lab import retime, row

    from sweeper.cli import main

    report = report_in(folder)
    for cell in (cell for cell in report.cells if cell.tokens_per_s):
        retime(Folder(folder), cell.id, 0.1 if cell is row(report, *overrides) else 1)
    assert main(["report", str(folder)]) == 0
    return report_in(folder)


def python(home, script, *arguments, env=os.environ, launcher="python"):
    """Run a script to its end. Returns its exit status and its output."""
    (log := home / "log.txt").unlink(missing_ok=True)
    return Forked([launcher, str(script), *arguments], {**env, "HF_HUB_OFFLINE": "1"}, home).wait(), log.read_text()


def run(home, script, *arguments, out="out", strict=False, launcher="python", overrides=()):
    """The same, under `sweeper run`. With `out=None`, it is given no folder."""
    from sweeper.cli import main

    said = []

    def start(command, env, meanwhile=None):
        status, output = python(home, *command[1:], env=env, launcher=launcher)
        said.append(output)
        return status

    words = [
        "run",
        *["--strict"] * strict,
        *([str(out)] if out else []),
        *overrides,
        "--",
        launcher,
        str(script),
        *arguments,
    ]
    with chdir(home), mock.patch("sweeper.launch.child.run", start), redirect_stderr(io.StringIO()) as own:
        status = main(words)
    return status, "".join(said) + own.getvalue()


def assert_run_trains_the_same(home, *arguments, launcher="python"):
    """Of train.py, under the winner in out/. Returns the output of that run."""
    updates = []
    for start in (python, run):
        status, output = start(home, TRAIN, *arguments, launcher=launcher)
        assert status == 0, output
        updates.append(torch.load(home / "update.pt"))
    assert "sweeper: training with" in output
    assert (updates[1] - updates[0]).norm() < 1e-4 * updates[0].norm()
    return output

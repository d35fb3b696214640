"""Tuning a script in a second per start: its processes are forked from a server that has done the imports.

The hook, the takeover, the plan and the judge are the real ones. tests/takeover/test_command_line.py starts real ones.
"""

import multiprocessing
import os
import runpy
import sys
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path
from unittest import mock

import psutil

from sweeper import hook
from sweeper.hook import startup
from sweeper.records import Folder, Report, files

EXAMPLES = Path(__file__).parents[1] / "examples"
QUICK = ["timing.seconds=0", "timing.steps=1", "timing.rematch_seconds=0"]
PRELOADED = ["sweeper.takeover.survey", "trl.trainer.sft_trainer", "trl.trainer.dpo_trainer", "lab"]
PRELOADED += ["transformers.models.llama.modeling_llama", "transformers.models.auto.processing_auto"]


class Forked(psutil.Process):
    """As much of `psutil.Popen` as a worker uses, for a command of the form `python SCRIPT ARGUMENTS`."""

    def __init__(self, command, env, cwd, stdin=None):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        self.child = context.Process(target=_as_python, args=(command[1:], dict(env), str(cwd)))
        self.child.start()
        super().__init__(self.child.pid)

    def poll(self):
        return self.child.exitcode

    def wait(self):
        self.child.join()
        return self.child.exitcode


def _as_python(arguments, env, cwd):
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    multiprocessing.set_start_method("fork", force=True)  # as in a fresh process, for a data loader's workers
    order = hook.current_order()
    log = Folder(Path(order.folder)).cell(order.cell_id).log if isinstance(order, hook.CellRun) else "log.txt"
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream)
    startup.install()
    sys.argv = arguments
    runpy.run_path(arguments[0], run_name="__main__")


@contextmanager
def forking(home):
    """In this block, `sweeper.cli.main` works in `home`, drives its cells itself, and forks their commands."""
    from lab import InProcess

    from sweeper.worker.prepare import prepare_all

    patches = {
        "sweeper.worker.command.psutil.Popen": Forked,
        "sweeper.launch.survey.prepare_in": lambda scratch, order: prepare_all(order, scratch),
        "sweeper.launch.survey.LocalLauncher": lambda folder, *_: InProcess(folder),
        "sweeper.commands.sweep.LocalLauncher": lambda folder, *_: InProcess(folder),
        "sweeper.commands.sweep.signal": mock.Mock(),
    }
    with ExitStack() as stack:
        stack.enter_context(chdir(home))
        stack.enter_context(mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"))
        for name, replacement in patches.items():
            stack.enter_context(mock.patch(name, replacement))
        yield


def tune(home, script, *overrides, arguments=(), out="out"):
    """The exit status of `sweeper tune`."""
    from sweeper.cli import main

    with forking(home):
        return main(["tune", *QUICK, f"hydra.sweep.dir={out}", *overrides, "--", "python", str(script), *arguments])


def report_of(folder):
    return files.read(folder / "report.json", Report).workloads[0]

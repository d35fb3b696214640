"""A worker's side of a cell whose workload is a user's command: start it, ask its trainer for results, and kill it.

The trainer may be several processes down, behind a shell or a launcher, so the two talk through named pipes.
"""

import os
import select
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import BinaryIO

import msgspec
import psutil

from sweeper import hook
from sweeper.config import DeviceKind
from sweeper.records import Folder, Job, Result
from sweeper.records.results import result_of_exit
from sweeper.records.script import CENSUS, Turn

POLL_S = 0.2
QUIET = {"WANDB_MODE": "disabled", "HF_HUB_DISABLE_TELEMETRY": "1"}  # for a script that starts a tracker itself
NO_TRAINER = "it ended without calling the train() of a transformers Trainer"
UNHOOKED = (
    "one of its processes loaded torch without sweeper's hook, so it would really have trained. The hook comes through "
    "PYTHONPATH: add to that variable instead of replacing it, and use Python 3.11 or newer without -I, -E or -S"
)


@contextmanager
def started(job: Job, folder: Folder) -> Iterator[Callable[[Turn | None], Result]]:
    """Start the job's command. Yields a function that asks for a turn of re-timing, or with None, for the whole cell.

    The command never gets past `train()`: it is killed there, so that no later line of it runs.
    """
    workload, is_survey = job.prepared.workload, "survey" in job.cell.roles
    with tempfile.TemporaryDirectory(prefix="sweeper-") as scratch, ExitStack() as stack:
        census = str(folder.cell(job.cell.id).path.resolve() / CENSUS) if is_survey else None
        devices = "" if job.prepared.machine.kind is DeviceKind.cpu else os.environ.get("CUDA_VISIBLE_DEVICES")
        place = str(folder.path.resolve()), job.cell.id
        template_time = (job.prepared.began or datetime.now()).isoformat()
        order = hook.CellRun(
            *place, workload.seed, time.time(), template_time, scratch, job.cell.ranks, census, devices
        )
        order.marker.touch()
        paths = order.replies, *map(order.requests, range(order.ranks))
        replies, *requests = (stack.enter_context(_new_pipe(path)) for path in paths)
        env = hook.environment(order) | QUIET | {"PYTHONHASHSEED": str(workload.seed % 2**32)}
        try:
            command = psutil.Popen(workload.command, env=env, cwd=job.cwd, stdin=subprocess.DEVNULL)
        except OSError as error:
            failure = Result("crashed", f"{error.filename} cannot be started: {error.strerror}")
            yield lambda _: failure
            return
        stack.callback(_kill, command)
        yield partial(_ask, command, requests, replies, order.marker if is_survey else None)


def _new_pipe(path: Path) -> BinaryIO:
    """Open for both directions, so that neither opening nor reading depends on the other side being there."""
    os.mkfifo(path, 0o600)
    return path.open("r+b", buffering=0)


def _ask(
    command: psutil.Popen, requests: list[BinaryIO], replies: BinaryIO, marker: Path | None, turn: Turn | None
) -> Result:
    """The first reply counts: rank 0's result, or the failure of any rank."""
    for pipe in requests:
        pipe.write(msgspec.json.encode(turn) + b"\n")
    reply = b""
    while b"\n" not in reply:
        if select.select([replies], [], [], POLL_S)[0]:
            reply += replies.read(2**16)
        elif (code := command.poll()) is not None:
            failed = f"it failed with exit status {code}"
            return result_of_exit(code) if code < 0 else Result("crashed", failed if code else NO_TRAINER)
        elif marker and any(_lacks_hook(process, marker) for process in _tree(command)):
            return Result("unsupported", UNHOOKED)
    return msgspec.json.decode(reply.partition(b"\n")[0], type=Result)


def _lacks_hook(process: psutil.Process, marker: Path) -> bool:
    def has_torch() -> bool:
        return b"libtorch_python" in Path(f"/proc/{process.pid}/maps").read_bytes()

    with suppress(psutil.Error, OSError):
        # Asked twice, since a process that execs or exits in between loses torch and the marker together.
        return has_torch() and all(Path(file.path) != marker.resolve() for file in process.open_files()) and has_torch()
    return False


def _tree(command: psutil.Popen) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return [command, *command.children(recursive=True)]
    return []


def _kill(command: psutil.Popen) -> None:
    """Parents first, or a shell would go on to its next line, and a launcher would restart its ranks."""
    for process in _tree(command):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    command.wait()

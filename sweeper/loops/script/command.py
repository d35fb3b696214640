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
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import BinaryIO

import msgspec
import psutil

from sweeper import hook
from sweeper.config import DeviceKind
from sweeper.guard import Guard
from sweeper.guard.caches import writable_paths
from sweeper.loops.script.staging import Staging
from sweeper.records import Folder, Job, Result
from sweeper.records.results import result_of_exit
from sweeper.records.script import CENSUS, Turn

POLL_S = 0.2
QUIET = {"WANDB_MODE": "disabled", "HF_HUB_DISABLE_TELEMETRY": "1"}  # for a script that starts a tracker itself
NO_TRAINING = (
    "it ended without calling the train() of a transformers Trainer, and without the twenty or so optimizer steps "
    "that a cell takes in any other loop. Give the command and the flags that train"
)
UNHOOKED = (
    "one of its processes loaded torch without sweeper's hook, so it would really have trained. The hook comes through "
    "PYTHONPATH: add to that variable instead of replacing it, and use Python 3.11 or newer without -I, -E or -S"
)


@dataclass
class LaterCell:
    """A further cell of a search. A survey has another folder than the cells that follow it."""

    job: Job
    folder: Folder


Request = Turn | LaterCell | None  # None is the cell that it was started for


@contextmanager
def started(job: Job, folder: Folder) -> Iterator[Callable[[Request], Result]]:
    """Start the job's command. Yields the function that sends it a request.

    The command never gets past `train()`: it is killed there, so that no later line of it runs.
    """
    workload = job.prepared.workload
    with tempfile.TemporaryDirectory(prefix="sweeper-") as name, ExitStack() as stack:
        scratch = Path(name).resolve()
        cwd = Path(job.cwd).resolve()
        words = folder.read_vault().reveal(workload.command)
        guard = Guard(job.files.guard, scratch, writable_paths(job.files.writable, cwd), cwd, words)
        guard = guard.or_next_that_works()
        if guard.kind.is_weaker_than(job.prepared.guard):
            why = f"its node cannot guard your files as the first did; files.guard={guard.kind} accepts that"
            yield lambda _: Result("unsupported", why, guard=guard.kind)
            return

        staging = Staging(job, folder, Folder(scratch / "folder"))
        order = _order(job, staging.private, guard)
        order.marker.touch()
        paths = order.replies, *map(order.requests, range(order.ranks))
        replies, *requests = (stack.enter_context(_new_pipe(path)) for path in paths)
        env = hook.environment(order) | QUIET | {"PYTHONHASHSEED": str(workload.seed % 2**32)}
        env["TMPDIR"] = tempfile.mkdtemp(prefix="", dir=scratch)
        try:
            command = psutil.Popen(words, env=env, cwd=job.cwd, stdin=subprocess.DEVNULL, preexec_fn=guard.enter)
        except OSError as error:
            failure = Result("crashed", f"{error.filename} cannot be started: {error.strerror}")
            yield lambda _: failure
            return
        stack.callback(staging.collect)
        stack.callback(_kill, command)
        yield partial(_ask, command, requests, replies, order, staging)


def _order(job: Job, folder: Folder, guard: Guard) -> hook.CellRun:
    is_survey = "survey" in job.cell.roles
    return hook.CellRun(
        folder=str(folder.path),
        cell_id=job.cell.id,
        seed=job.prepared.workload.seed,
        start_time=time.time(),
        template_time=(job.prepared.began or datetime.now()).isoformat(),
        scratch=str(guard.scratch),
        ranks=job.cell.ranks,
        census=str(folder.cell(job.cell.id).path / CENSUS) if is_survey else None,
        devices="" if job.prepared.machine.kind is DeviceKind.cpu else os.environ.get("CUDA_VISIBLE_DEVICES"),
        redirection=os.pathsep.join(guard.redirection),
    )


def _new_pipe(path: Path) -> BinaryIO:
    """Open for both directions, so that neither opening nor reading depends on the other side being there."""
    os.mkfifo(path, 0o600)
    return path.open("r+b", buffering=0)


def _ask(
    command: psutil.Popen,
    requests: list[BinaryIO],
    replies: BinaryIO,
    order: hook.CellRun,
    staging: Staging,
    request: Request,
) -> Result:
    """The first reply counts: rank 0's result, or the failure of any rank."""
    if isinstance(request, LaterCell):
        staging.begin(request.job, request.folder)
    for pipe in requests:
        pipe.write(msgspec.json.encode(request.job.cell.id if isinstance(request, LaterCell) else request) + b"\n")
    reply = b""
    while b"\n" not in reply:
        if not isinstance(request, Turn):
            staging.show_phase()
        if select.select([replies], [], [], POLL_S)[0]:
            reply += replies.read(2**16)
        elif (code := command.poll()) is not None:
            return _result_of_ending(code, order)
        elif order.census and not request and any(_lacks_hook(process, order.marker) for process in _tree(command)):
            return Result("unsupported", UNHOOKED)
    result = msgspec.json.decode(reply.partition(b"\n")[0], type=Result)
    if result.goes_on:
        staging.collect()
    return result


def _result_of_ending(code: int, order: hook.CellRun) -> Result:
    if code < 0:
        return result_of_exit(code)
    if not code:
        return Result("unsupported", NO_TRAINING)
    if not order.error.exists():
        return Result("crashed", f"it failed with exit status {code}")
    error = order.error.read_text()
    return Result("oom" if "OutOfMemoryError" in error else "crashed", f"it failed with {error}")


def _lacks_hook(process: psutil.Process, marker: Path) -> bool:
    def has_torch() -> bool:
        return b"libtorch_python" in Path(f"/proc/{process.pid}/maps").read_bytes()

    def has_marker() -> bool:
        """Whether the process holds the marker. That is known by its inode, since the process has another root."""
        for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                if descriptor.samefile(marker):
                    return True
        return False

    with suppress(OSError):
        # Asked twice, since a process that execs or exits in between loses torch and the marker together.
        return has_torch() and not has_marker() and has_torch()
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

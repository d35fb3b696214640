"""A fork server for local workers. It imports torch and transformers once, which takes most of a short cell's time.

For each request it forks a keeper, and that forks the worker. The keeper is to the worker what a supervisor is to one
that it starts itself: it reports the exit status, and lets no descendant outlive the worker or the request.

Usage: python -m sweeper.launch.forkserver DESCRIPTOR
"""

import json
import os
import runpy
import select
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from threading import Thread
from typing import NoReturn

from sweeper.launch import processes

POLL_S = 0.25
PRELOADED = "sweeper.loops.task.preload"


class ForkServer:
    """The driver's side. The server ends with this object, or with this process."""

    def __init__(self, env: Mapping[str, str] | None = None) -> None:
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind("")  # Linux picks a name, which is no file
            listener.listen()
            self.address: bytes = listener.getsockname()
            streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "pass_fds": [listener.fileno()]}
            server = processes.start(__name__, listener.fileno(), env=dict(env or {}), **streams)
        weakref.finalize(self, _end, server)


class Forked:
    """A forked worker, with the part of `subprocess.Popen`'s interface that a supervisor uses."""

    def __init__(self, keeper: socket.socket) -> None:
        self.replies = keeper.makefile("rb", buffering=0)
        self.pid = int(self.replies.readline())
        self.returncode: int | None = None

    def poll(self) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        if self.returncode is None:
            if not select.select([self.replies], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired("the worker", timeout or 0)
            self.returncode = int(self.replies.readline() or -signal.SIGKILL)  # a worker dies with its keeper
            self.replies.close()
        return self.returncode


def fork(
    address: bytes, command: Sequence[object], env: Mapping[str, str], log: Path, give_up: Callable[[], object]
) -> Forked | None:
    """Run a module with its arguments in a fork of the server. None if the server has ended, or `give_up` says so."""
    with suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        _require_same_user(server)
        server.sendall(json.dumps([list(map(str, command)), env, str(log)]).encode() + b"\n")
        while not give_up():
            if select.select([server], [], [], POLL_S)[0]:
                return Forked(server)
    return None


def _end(server: subprocess.Popen[bytes]) -> None:
    server.kill()
    server.wait()


def _require_same_user(peer: socket.socket) -> None:
    _, user, _ = struct.unpack("iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if user != os.getuid():
        raise PermissionError("the other side of the fork server's socket belongs to another user")


def _serve(listener: socket.socket) -> socket.socket:
    """Accept requests for ever. It returns only in a keeper, with that request's connection."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that keepers leave no zombies
    while True:
        supervisor, _ = listener.accept()
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return supervisor
        supervisor.close()


def _keep(worker: int, supervisor: socket.socket) -> NoReturn:
    def end_with_supervisor() -> None:
        with suppress(OSError):
            supervisor.recv(1)
        os.kill(worker, signal.SIGKILL)

    Thread(target=end_with_supervisor, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    processes.kill_descendants()
    with suppress(OSError):
        supervisor.sendall(b"%d\n" % status)
    os._exit(0)


def main(descriptor: str) -> None:
    import_module(PRELOADED).load()  # by name, since the driver imports this module too
    with _serve(socket.socket(fileno=int(descriptor))) as supervisor:
        _require_same_user(supervisor)
        with supervisor.makefile("rb") as requests:
            sys.argv, env, log_path = json.loads(requests.readline())
        processes.adopt_orphans()
        worker = os.fork()
        if worker:
            _keep(worker, supervisor)
        os.setsid()
        processes.end_with_parent()
        with Path(log_path).open("ab") as log:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log.fileno(), stream.fileno())
        os.environ.update(env)
        tempfile.tempdir = None  # the server has looked it up already
        supervisor.sendall(b"%d\n" % os.getpid())
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

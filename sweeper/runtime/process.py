"""A worker's process: starting and ending it, turning what it raises into a result, and starting a cell's ranks."""

import gc
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import parent_process
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Any, NoReturn
from unittest.mock import patch

import psutil

from sweeper.errors import Unsupported, is_disk_full, is_out_of_memory, summary
from sweeper.guard.caches import cache_folder
from sweeper.options import determinism
from sweeper.options.setup import Setup
from sweeper.records import Result
from sweeper.records.nodes import Node
from sweeper.records.results import EXIT_DISK_FULL, result_of_exit
from sweeper.runtime import nodes

DEATH_SHOWS_S = 5
LEFT_OVER_BYTES = 10**8  # small tables that libraries keep

preloading_s = 0.0  # in a forked worker: the time of the imports that it was spared


def attempt(work: Callable[[], Result]) -> Result:
    try:
        return work()
    except Unsupported as error:
        return Result("unsupported", str(error))
    except Exception as error:
        if is_disk_full(error):
            return result_of_exit(EXIT_DISK_FULL)
        traceback.print_exc()
        if is_out_of_memory(error):
            return Result("oom", summary(error))
        return Result("unsupported" if determinism.REFUSAL in str(error) else "crashed", summary(error))


def before_import(setup: Setup) -> None:
    for option in setup.options.values():
        option.before_import()


@contextmanager
def quick_imports() -> Iterator[None]:
    """Keep the garbage collector off torch's million long-lived objects, both during imports and in timings."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def age_s() -> float:
    """The time since this process started, as if it had done all of its imports itself."""
    return time.time() - psutil.Process().create_time() + preloading_s


@contextmanager
def as_if_new() -> Iterator[None]:
    """The block of one of a worker's several cells. Its variables end with it, and its time is not the next's age."""
    global preloading_s
    began = time.time()
    try:
        with patch.dict(os.environ):
            yield
    finally:
        preloading_s -= time.time() - began


def gives_memory_back(held_before: int = 0) -> bool:
    """Free what a cell has left, and return whether its GPU is as empty again as a next cell needs it."""
    import torch

    from sweeper.kernels.allocator import empty_cache

    gc.collect()
    if not torch.cuda.is_initialized():
        return True
    torch._C._cuda_clearCublasWorkspaces()
    empty_cache()
    return torch.cuda.memory_allocated() <= held_before + LEFT_OVER_BYTES


def exit_now() -> NoReturn:
    """Exit without the interpreter's teardown, which takes a second and can hang on a user's threads."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


def share_caches() -> None:
    """Keep compiled and tuned kernels where every cell finds them. torch's default is one node's /tmp."""
    home = cache_folder()
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(home / "inductor"))
    os.environ.setdefault("TRITON_CACHE_DIR", str(home / "triton"))
    os.environ.setdefault("TRITON_CACHE_AUTOTUNING", "1")


def enter_cwd(cwd: str) -> None:
    """Go to where the sweep was started: the user's relative paths and modules are there, even on a resume."""
    sys.path.insert(0, cwd)
    if Path(cwd).is_dir():
        os.chdir(cwd)


@dataclass
class Rank:
    number: int
    size: int
    store: str  # where the ranks meet: a file on one node, and HOST:PORT on several
    nodes: int = 1

    @property
    def local_size(self) -> int:
        """The number of ranks on each node."""
        return self.size // self.nodes

    @property
    def local_number(self) -> int:
        """The process's number on its own node, and so the index of its GPU."""
        return self.number % self.local_size

    @property
    def init_method(self) -> str:
        return f"{'tcp' if self.nodes > 1 else 'file'}://{self.store}"


Handler = Callable[..., Result]
Reply = tuple[Result, bool]  # and whether the result is that of a death, rather than of an exception
Members = dict[Any, BaseProcess | Node]  # by its pipe: a rank on this node, or another node

peers: list[nodes.Peer] = []  # on the head of a cell with several nodes: the other nodes' workers


@dataclass
class _Share:
    """The ranks that one node starts."""

    make_handler: Callable[[Rank], Handler]
    ranks: list[Rank]


@contextmanager
def ranks(size: int, make_handler: Callable[[Rank], Handler]) -> Iterator[Handler]:
    """Start the ranks, each of which makes its own handler. Yields a function that calls all, for rank 0's result.

    They are spread evenly over the job's nodes. Those on other nodes start at the first call, and end with the job.
    """
    with ExitStack() as stack:
        if peers:
            port = stack.enter_context(nodes.reserved_port(peers[0].node))
            stores = [f"localhost:{port}", *(peer.node.on_head(port) for peer in peers)]
        else:
            stores = [f"{stack.enter_context(tempfile.TemporaryDirectory(prefix='sweeper-'))}/store"]
        each = size // len(stores)
        here, *there = (
            _Share(make_handler, [Rank(node * each + local, size, store, len(stores)) for local in range(each)])
            for node, store in enumerate(stores)
        )
        local = _start(here, stack)
        remote: Members = {peer.pipe: peer.node for peer in peers}

        def call(*arguments: object) -> Result:
            for peer, share in zip(peers, there, strict=True):
                _send(peer.pipe, (share, arguments))
            for pipe in local:
                _send(pipe, arguments)
            return _collect(local | remote)[0]

        yield call


def serve_head(head: Connection) -> NoReturn:
    """On a node other than the head: run this node's share of each call, until the head's worker has gone."""
    calls: SimpleQueue[tuple[_Share, tuple[object, ...]]] = SimpleQueue()

    def listen() -> None:  # in a thread, since the ranks may hang in a call when the head goes
        with suppress(EOFError, OSError):
            while True:
                calls.put(head.recv())
        exit_now()

    Thread(target=listen, daemon=True).start()
    started: dict[str, Members] = {}
    with ExitStack() as stack:
        while True:
            share, arguments = calls.get()
            store = share.ranks[0].store
            if store not in started:
                started[store] = _start(share, stack)
            for pipe in started[store]:
                _send(pipe, arguments)
            reply = _collect(started[store])
            if reply[0].status != "ok":
                os.fsync(sys.stderr.fileno())  # the head is about to read this node's log
            _send(head, reply)


def _start(share: _Share, stack: ExitStack) -> Members:
    context = multiprocessing.get_context("spawn")
    members: Members = {}
    for rank in share.ranks:
        near_end, far_end = context.Pipe()
        process = context.Process(target=_serve, args=(share.make_handler, rank, far_end), name=f"rank {rank.number}")
        process.start()
        far_end.close()
        stack.callback(process.join)
        stack.callback(process.kill)
        members[near_end] = process
    return members


def _send(pipe: Connection, message: object) -> None:
    with suppress(OSError):  # the missing reply reports it
        pipe.send(message)


def _collect(members: Members) -> Reply:
    """The first member's reply, or the first failure, since the others would wait for that one for ever.

    A death makes the other ranks raise. So an exception is taken for the cause only if no death shows soon after it.
    """
    replies: dict[Any, Reply] = {}
    raised = None
    deadline = None
    while waiting := [pipe for pipe in members if pipe not in replies]:
        ready = wait(waiting, deadline and max(0, deadline - time.monotonic()))
        if not ready:
            break
        result, died = replies[ready[0]] = _receive(ready[0], members[ready[0]])
        if died or result.status not in ("ok", "crashed"):
            return result, died
        if result.status == "crashed" and not raised:
            raised = result
            deadline = time.monotonic() + DEATH_SHOWS_S
    if raised:
        return raised, False
    first = replies[next(iter(members))][0]
    devices = {result.machine.device or "" for result, _ in replies.values() if result.machine}
    if len(devices) > 1:
        first.warnings.append(
            f"its ranks ran on different devices ({', '.join(sorted(devices))}). Set launcher.constraint."
        )
    return first, False


def _receive(pipe: Any, member: BaseProcess | Node) -> Reply:
    try:
        return pipe.recv()
    except (EOFError, OSError):
        if isinstance(member, Node):
            return Result("lost", f"its node {member.name} stopped answering"), True
        member.join()
        result = result_of_exit(member.exitcode or 0)
        return replace(result, reason=f"{member.name}: {result.reason}"), True


def _end_with_parent() -> None:
    """A rank that hangs would otherwise outlive a worker whose supervisor was killed too."""
    parent = parent_process()
    if parent:
        parent.join()
        os._exit(0)


def _serve(make_handler: Callable[[Rank], Handler], rank: Rank, pipe: Connection) -> None:
    Thread(target=_end_with_parent, daemon=True).start()
    handler = make_handler(rank)
    with suppress(EOFError):
        while True:
            pipe.send((attempt(partial(handler, *pipe.recv())), False))
    exit_now()

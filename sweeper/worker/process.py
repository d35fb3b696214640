"""A worker's process: starting and ending it, turning what it raises into a result, and starting a cell's ranks."""

import gc
import multiprocessing
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NoReturn

from sweeper.errors import Unsupported, is_disk_full, is_out_of_memory, summary
from sweeper.options import determinism
from sweeper.options.setup import Setup
from sweeper.records import Result
from sweeper.records.results import EXIT_DISK_FULL, result_of_exit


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


def exit_now() -> NoReturn:
    """Exit without the interpreter's teardown, which takes a second and can hang on a user's threads."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


def share_caches() -> None:
    """Keep compiled and tuned kernels where every cell finds them. torch's default is one node's /tmp."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "sweeper")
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
        """Its number on its own node, and so the index of its GPU."""
        return self.number % self.local_size

    @property
    def init_method(self) -> str:
        return f"{'tcp' if self.nodes > 1 else 'file'}://{self.store}"


Handler = Callable[..., Result]


@contextmanager
def ranks(size: int, make_handler: Callable[[Rank], Handler]) -> Iterator[Handler]:
    """Start the ranks, each of which makes its own handler. Yields a function that calls all, for rank 0's result."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory(prefix="sweeper-") as folder, ExitStack() as stack:
        pipes: dict[Any, BaseProcess] = {}
        for number in range(size):
            near_end, far_end = context.Pipe()
            arguments = make_handler, Rank(number, size, f"{folder}/store"), far_end
            pipes[near_end] = process = context.Process(target=_serve, args=arguments, name=f"rank {number}")
            process.start()
            far_end.close()
            stack.callback(process.join)
            stack.callback(process.kill)
        yield partial(_call, pipes)


def _call(pipes: dict[Any, BaseProcess], *arguments: object) -> Result:
    """Returns at the first failure, since the other ranks would wait for that one for ever."""
    for pipe in pipes:
        with suppress(ConnectionError):  # the missing reply reports it
            pipe.send(arguments)
    results: dict[Any, Result] = {}
    while waiting := [pipe for pipe in pipes if pipe not in results]:
        pipe = wait(waiting)[0]
        results[pipe] = _receive(pipe, pipes[pipe])
        if results[pipe].status != "ok":
            return results[pipe]
    return results[next(iter(pipes))]


def _receive(pipe: Any, process: BaseProcess) -> Result:
    try:
        return pipe.recv()
    except (EOFError, ConnectionError):
        process.join()
        result = result_of_exit(process.exitcode or 0)
        return replace(result, reason=f"{process.name}: {result.reason}")


def _serve(make_handler: Callable[[Rank], Handler], rank: Rank, pipe: Connection) -> None:
    handler = make_handler(rank)
    with suppress(EOFError):
        while True:
            pipe.send(attempt(partial(handler, *pipe.recv())))
    exit_now()

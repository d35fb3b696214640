"""The processes of one cell, started by another that puts questions to them."""

import multiprocessing
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from sweeper.records.results import Result, result_of_exit
from sweeper.worker.outcome import attempt
from sweeper.worker.process import leave


@dataclass
class Rank:
    number: int
    size: int
    store: str  # the file through which the ranks meet


Answer = Callable[..., Result]


@contextmanager
def ranks(size: int, make_answer: Callable[[Rank], Answer]) -> Iterator[Answer]:
    """Each process makes its own way to answer. What is yielded asks them all, and gives the first rank's result."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory(prefix="sweeper-") as folder, ExitStack() as stack:
        lines: dict[Any, BaseProcess] = {}
        for number in range(size):
            near_end, far_end = context.Pipe()
            arguments = make_answer, Rank(number, size, f"{folder}/store"), far_end
            lines[near_end] = process = context.Process(target=_serve, args=arguments, name=f"rank {number}")
            process.start()
            far_end.close()
            stack.callback(process.join)
            stack.callback(process.kill)
        yield partial(_ask, lines)


def _ask(lines: dict[Any, BaseProcess], *question: object) -> Result:
    """The first failure is the result: the others would wait for that rank for ever."""
    for line in lines:
        with suppress(ConnectionError):  # the lack of an answer tells of it
            line.send(question)
    results: dict[Any, Result] = {}
    while waiting := [line for line in lines if line not in results]:
        line = wait(waiting)[0]
        results[line] = _receive(line, lines[line])
        if results[line].status != "ok":
            return results[line]
    return results[next(iter(lines))]


def _receive(line: Any, process: BaseProcess) -> Result:
    try:
        return line.recv()
    except (EOFError, ConnectionError):
        process.join()
        result = result_of_exit(process.exitcode or 0)
        return replace(result, reason=f"{process.name}: {result.reason}")


def _serve(make_answer: Callable[[Rank], Answer], rank: Rank, line: Connection) -> None:
    answer = make_answer(rank)
    with suppress(EOFError):
        while True:
            line.send(attempt(partial(answer, *line.recv())))
    leave()

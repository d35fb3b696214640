"""Starting the processes of a cell that has several, and making one result of theirs."""

import multiprocessing
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

from sweeper.measure.process import leave
from sweeper.records.results import Result

Rank = tuple[int, int, str]  # its number, how many there are, and the file through which they meet


def run_ranks(size: int, work: Callable[[Rank], Result]) -> Result:
    """The first failure ends them all: the others would wait for it for ever."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory(prefix="sweeper-") as folder:
        lines: list[Any] = []
        processes = []
        for rank in range(size):
            near_end, far_end = context.Pipe(duplex=False)
            processes.append(context.Process(target=_rank, args=(work, (rank, size, f"{folder}/store"), far_end)))
            processes[-1].start()
            far_end.close()
            lines.append(near_end)
        try:
            results: dict[int, Result] = {}
            while len(results) < size:
                rank = lines.index(wait([line for index, line in enumerate(lines) if index not in results])[0])
                results[rank] = _receive(lines[rank], processes[rank], rank)
                if results[rank].status != "ok":
                    return results[rank]
            return results[0]
        finally:
            for process in processes:
                process.kill()
                process.join()


def _receive(line: Connection, process: Any, rank: int) -> Result:
    try:
        return line.recv()
    except EOFError:
        process.join()
        return Result(
            "oom" if process.exitcode == -9 else "crashed", f"rank {rank} ended with status {process.exitcode}"
        )


def _rank(work: Callable[[Rank], Result], rank: Rank, line: Connection) -> None:
    line.send(work(rank))
    leave()

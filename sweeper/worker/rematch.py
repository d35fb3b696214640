"""One heat of a rematch: close leaders take turns on the same devices, so that drift falls on all of them alike.

Each contender keeps processes of its own, since kernels and patches change a whole process.
"""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from sweeper import statistics
from sweeper.records.folder import Folder
from sweeper.records.manifest import Job
from sweeper.records.results import Result
from sweeper.worker.process import before_torch, quick_imports
from sweeper.worker.ranks import Answer, Rank, ranks

SHORTEST_TURN_S = 0.25


class _Forfeit(Exception):
    def __init__(self, result: Result) -> None:
        self.result = result


def rematch(job: Job, folder: Folder) -> Result:
    size, announce = job.cell.processes, folder.cell(job.cell.id).phase.write_text
    with ExitStack() as stack:
        contenders = {
            cell_id: stack.enter_context(ranks(size, partial(_contender, folder, cell_id, job.cell.park)))
            for cell_id in job.cell.contenders
        }

        def turn(cell_id: str, steps: range) -> float:
            if (result := contenders[cell_id](steps)).total_s is None:
                raise _Forfeit(replace(result, reason=f"{cell_id}: {result.reason}"))
            return result.total_s

        try:
            return _heat(job, len(folder.read_steps(job.prepared.id).timed), turn, announce)
        except _Forfeit as forfeit:
            return forfeit.result


def _heat(job: Job, steps: int, turn: Callable[[str, range], float], announce: Callable[[str], object]) -> Result:
    assert job.cell.timing
    cell_ids, device = job.cell.contenders, job.prepared.machine.kind
    announce("warming up")
    length = math.ceil(SHORTEST_TURN_S / min(turn(cell_id, range(1)) for cell_id in cell_ids))
    heat = Result("ok", rounds={cell_id: [] for cell_id in cell_ids}, cycle=steps // math.gcd(steps, length))
    deadline = time.monotonic() + job.cell.timing.rematch_seconds
    done = 0
    while not statistics.settled(heat, device, out_of_time=time.monotonic() > deadline):
        announce(f"timing round {done + 1}")
        for cell_id in statistics.order(cell_ids, done):
            heat.rounds[cell_id].append(turn(cell_id, range(done * length, (done + 1) * length)))
        done += 1
    return heat


def _contender(folder: Folder, cell_id: str, park: bool, rank: Rank) -> Answer:
    job = folder.cell(cell_id).read_job()
    before_torch(job.cell.choice.setup)
    with quick_imports():
        from sweeper.worker.contender import Contender
    return Contender(job, folder.read_steps(job.prepared.id).timed, rank, park).take_turn

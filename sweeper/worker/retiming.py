"""One re-timing job: cells of similar speed take turns on the same devices, so that drift affects them all alike.

Each cell keeps processes of its own, since a patch can change a whole process.
"""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from sweeper import statistics
from sweeper.config import DeviceKind
from sweeper.loops import jobs
from sweeper.records import Folder, Job, Result
from sweeper.runtime.machine import has_exclusive_gpu

SHORTEST_TURN_S = 0.25
EXCLUSIVE = (
    "the GPU is in exclusive-process mode, and re-timing keeps one process per leader on it. Use a GPU in the default "
    "mode (nvidia-smi -c DEFAULT), or raise timing.seconds for steadier first timings"
)


class _CellFailed(Exception):
    """Carries the failed cell's result."""


def retime(job: Job, folder: Folder) -> Result:
    if job.prepared.machine.kind is DeviceKind.cuda and has_exclusive_gpu():
        return Result("unsupported", EXCLUSIVE)
    announce = folder.cell(job.cell.id).phase.write_text
    with ExitStack() as stack:
        cells = {cell_id: jobs.contender(job, folder, cell_id, stack) for cell_id in job.cell.contenders}

        def turn(cell_id: str, steps: range) -> float:
            result = cells[cell_id](steps)
            if result.total_s is None:
                raise _CellFailed(replace(result, reason=f"{cell_id}: {result.reason}"))
            return result.total_s

        try:
            return _rounds(job, len(folder.read_steps(job.prepared.id).timed), turn, announce)
        except _CellFailed as failed:
            return failed.args[0]


def _rounds(job: Job, steps: int, turn: Callable[[str, range], float], announce: Callable[[str], object]) -> Result:
    assert job.cell.timing
    cell_ids = job.cell.contenders
    device = job.prepared.machine.kind
    announce("warming up")
    length = math.ceil(SHORTEST_TURN_S / min(turn(cell_id, range(1)) for cell_id in cell_ids))
    result = Result("ok", rounds={cell_id: [] for cell_id in cell_ids}, cycle=steps // math.gcd(steps, length))
    deadline = time.monotonic() + job.cell.timing.rematch_seconds
    done = 0
    while not statistics.settled(result, device, out_of_time=time.monotonic() > deadline):
        announce(f"timing round {done + 1}")
        for cell_id in statistics.order(cell_ids, done):
            result.rounds[cell_id].append(turn(cell_id, range(done * length, (done + 1) * length)))
        done += 1
    return result

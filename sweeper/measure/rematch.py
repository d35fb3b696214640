"""Timing close leaders again, in turns on one device, so that its drift falls on all of them alike.

Each contender keeps a process of its own, since kernels and patches change a whole process.
"""

import math
import multiprocessing
import time
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from sweeper import statistics
from sweeper.measure.process import before_torch, leave, quick_imports
from sweeper.records import files
from sweeper.records.folder import Folder
from sweeper.records.manifest import Job
from sweeper.records.results import Result

if TYPE_CHECKING:
    from sweeper.measure.training import Training

SHORTEST_TURN_S = 0.25


def rematch(job: Job, folder: Folder) -> Result:
    assert job.cell.timing
    announce, context = folder.cell(job.cell.id).phase.write_text, multiprocessing.get_context("spawn")
    lines = {}
    for cell_id in job.cell.contenders:
        lines[cell_id], far_end = context.Pipe()
        context.Process(target=_contend, args=(folder, cell_id, job.cell.park, far_end), daemon=True).start()
        far_end.close()

    def turn(cell_id: str, steps: range) -> float:
        lines[cell_id].send(steps)
        try:
            return lines[cell_id].recv()
        except (EOFError, ConnectionError):
            raise RuntimeError(f"the process of {cell_id} ended before its turn did") from None

    announce("warming up")
    quickest_s = min(turn(cell_id, range(1)) for cell_id in lines)
    length = math.ceil(SHORTEST_TURN_S / quickest_s)
    rounds: dict[str, list[float]] = {cell_id: [] for cell_id in lines}
    deadline = time.monotonic() + job.cell.timing.rematch_seconds
    done = 0
    while not statistics.settled(list(rounds.values()), out_of_time=time.monotonic() > deadline):
        announce(f"timing round {done + 1}")
        for cell_id in statistics.order(list(lines), done):
            rounds[cell_id].append(turn(cell_id, range(done * length, (done + 1) * length)))
        done += 1
    for line in lines.values():
        line.close()
    return Result("ok", rounds=rounds)


def _contend(folder: Folder, cell_id: str, park: bool, line: Connection) -> None:
    job = files.read(folder.cell(cell_id).config, Job)
    before_torch(job.cell.choice.setup)
    with quick_imports():
        import torch

        from sweeper.measure.building import build
        from sweeper.measure.timing import Stopwatch

    steps, stopwatch = folder.read_steps(job.prepared.id).timed, None
    try:
        while wanted := [steps[index % len(steps)] for index in line.recv()]:
            if not stopwatch:  # only now, so that no two contenders fill the device at once
                stopwatch = Stopwatch(build(job)[0])
                stopwatch.time(steps)
            elif (device := stopwatch.training.recipe.device).type == "cuda":
                _move(stopwatch.training, str(device))
                stopwatch.time(wanted[:1])  # takes back the memory that was given up
            seconds = sum(stopwatch.time(wanted))
            if park:
                _move(stopwatch.training, "cpu")
            torch.cuda.empty_cache()
            line.send(seconds)
    except EOFError:
        leave()


def _move(training: "Training", device: str) -> None:
    states = (state for optimizer in training.optimizers for state in optimizer.state.values())
    moments = [value for state in states for value in state.values() if getattr(value, "ndim", 0)]
    for tensor in (*training.recipe.model.parameters(), *moments):
        tensor.data = tensor.data.to(device)

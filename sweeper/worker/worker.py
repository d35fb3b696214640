"""The worker that measures one cell.

Usage: python -m sweeper.worker.worker FOLDER CELL_ID
"""

import faulthandler
import os
import sys
from functools import partial
from pathlib import Path

from sweeper.errors import is_disk_full
from sweeper.records import files
from sweeper.records.config.setup import Strategy
from sweeper.records.folder import Folder
from sweeper.records.manifest import Job
from sweeper.records.results import EXIT_DISK_FULL, Result
from sweeper.setups import user_code
from sweeper.setups.support import require_support
from sweeper.worker.outcome import attempt
from sweeper.worker.process import before_torch, enter, leave, quick_imports, share_caches
from sweeper.worker.ranks import Answer, Rank, ranks
from sweeper.worker.rematch import rematch


def run(job: Job, folder: Folder, rank: Rank | None = None) -> Result:
    result = attempt(partial(_run, job, folder, rank))
    result.sources |= user_code.sources(_users_code(job))
    return result


def _run(job: Job, folder: Folder, rank: Rank | None) -> Result:
    if job.cell.contenders:
        return rematch(job, folder)
    setup = job.cell.choice.setup
    require_support(setup, job.prepared, is_twin="twin" in job.cell.roles)
    if setup.parallel.strategy is not Strategy.none and not rank:
        with ranks(setup.parallel.processes, partial(_as_rank, job, folder)) as ask:
            return ask()
    before_torch(setup)
    with quick_imports():
        from sweeper.worker.cell import measure
        from sweeper.worker.parallel import join
    for name in _users_code(job):
        user_code.resolve(name)
    # Now, so that a cell that dies without a word is also run again once that code has changed.
    files.write(folder.cell(job.cell.id).sources, user_code.sources(_users_code(job)))
    if rank:
        join(rank, job.prepared.machine.kind)
    return measure(job, folder)


def _as_rank(job: Job, folder: Folder, rank: Rank) -> Answer:
    return partial(run, job, folder, rank)


def _users_code(job: Job) -> list[str]:
    workload = job.prepared.workload
    return list(filter(None, (job.cell.choice.setup.kernels.patch, workload.own_task, workload.optimizer._target_)))


def main(path: str, cell_id: str) -> None:
    faulthandler.enable()  # a segfault then leaves a traceback in the log
    folder = Folder(Path(path))
    job = folder.cell(cell_id).read_job()
    enter(job.cwd)
    share_caches()
    try:
        files.write(folder.cell(cell_id).outcome, run(job, folder))
    except OSError as error:
        if is_disk_full(error):
            os._exit(EXIT_DISK_FULL)
        raise
    leave()


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The worker that measures one cell.

Usage: python -m sweeper.measure.worker FOLDER CELL_ID
"""

import faulthandler
import os
import sys
import traceback
from pathlib import Path

from sweeper.errors import Unsupported, is_disk_full, is_out_of_memory, summary
from sweeper.measure.process import leave, quick_imports, share_caches
from sweeper.measure.rematch import rematch
from sweeper.records import files
from sweeper.records.folder import Folder
from sweeper.records.manifest import Job
from sweeper.records.results import EXIT_DISK_FULL, Result
from sweeper.setups import user_code
from sweeper.setups.kernels import hide_unchosen
from sweeper.setups.support import require_support


def run(job: Job, folder: Folder) -> Result:
    setup = job.cell.choice.setup
    try:
        if job.cell.contenders:
            return rematch(job, folder)
        require_support(setup, job.prepared.model, job.prepared.machine.kind, is_twin="twin" in job.cell.roles)
        hide_unchosen(setup.kernels)
        with quick_imports():
            from sweeper.measure.cell import measure
        result = measure(job, folder)
    except Unsupported as error:
        result = Result("unsupported", str(error))
    except Exception as error:
        if is_disk_full(error):
            raise  # no fault of the cell's
        traceback.print_exc()
        result = Result("oom" if is_out_of_memory(error) else "crashed", summary(error))
    result.sources = user_code.sources([setup.kernels.patch] if setup.kernels.patch else [])
    return result


def main(path: str, cell_id: str) -> None:
    faulthandler.enable()  # a segfault then leaves a traceback in the log
    folder = Folder(Path(path))
    job = files.read(folder.cell(cell_id).config, Job)
    sys.path.insert(0, job.cwd)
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

"""Turning whatever a cell's work raises into its result."""

import traceback
from collections.abc import Callable

from sweeper.errors import Unsupported, is_disk_full, is_out_of_memory, summary
from sweeper.records.results import EXIT_DISK_FULL, Result, result_of_exit
from sweeper.setups import determinism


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
        return Result("unsupported" if determinism.refused(error) else "crashed", summary(error))

"""How a job reaches its loop: in this process and its ranks, or inside a user's command. It imports no torch."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial

from sweeper import user_code
from sweeper.loops.script import command
from sweeper.loops.task import preload
from sweeper.records import Folder, Job, Result, files
from sweeper.records.script import Turn
from sweeper.runtime import process
from sweeper.runtime.process import Handler, Rank
from sweeper.runtime.sources import imported_sources, named_code

COMPILATION_RECORDS = 10_000  # dynamo keeps only the last 64, and a cell warns of every function that stayed eager


def measure(job: Job, folder: Folder, rank: Rank | None = None) -> Result:
    """The result of the job's cell, whatever goes wrong in it."""
    return _attempt(job, partial(_in_command if job.prepared.workload.command else _here, job, folder, rank))


@contextmanager
def one_after_another() -> Iterator[Callable[[Job, Folder], Result]]:
    """Yields `measure` for the cells of a search. It can be called again after a result that `goes_on`."""
    with ExitStack() as stack:
        asks: list[Callable[[command.Request], Result]] = []

        def in_command(job: Job, folder: Folder) -> Result:
            if asks:
                return asks[0](command.LaterCell(job, folder))
            asks.append(stack.enter_context(command.started(job, folder)))
            return asks[0](None)

        def measure_next(job: Job, folder: Folder) -> Result:
            if job.prepared.workload.command:
                return _attempt(job, partial(in_command, job, folder))
            with process.as_if_new():
                result = _attempt(job, partial(_here, job, folder, None))
            result.goes_on = job.leaves_process_usable(result.status) and process.gives_memory_back()
            return result

        yield measure_next


def contender(job: Job, folder: Folder, cell_id: str, stack: ExitStack) -> Handler:
    """The function that makes a cell of a re-timing job take a turn. Its processes end with `stack`."""
    if not job.prepared.workload.command:
        return stack.enter_context(process.ranks(job.cell.processes, partial(_retimed, folder, cell_id, job.cell.park)))

    @cache  # started in its first turn, so that no two commands fill the device at once
    def started() -> Callable[[Turn], Result]:
        alone = replace(folder.cell(cell_id).read_job(), goes_on=False)  # in a search, it may have led on to others
        return stack.enter_context(command.started(alone, folder))

    return lambda steps: started()(Turn(steps.start, steps.stop, job.cell.park))


def _attempt(job: Job, work: Callable[[], Result]) -> Result:
    result = process.attempt(work)
    result.sources |= imported_sources(job)
    return result.redacted()


def _in_command(job: Job, folder: Folder, rank: Rank | None) -> Result:
    setup = job.cell.choice.setup
    if not (job.cell.choice.is_script or "survey" in job.cell.roles):
        setup.require_support(job.prepared.context(setup, is_twin="twin" in job.cell.roles))  # saves a start-up
    with command.started(job, folder) as ask:
        return ask(None)


def _here(job: Job, folder: Folder, rank: Rank | None) -> Result:
    job = folder.revealed(job)
    setup = job.cell.choice.setup
    process.before_import(setup)
    setup.require_support(job.prepared.context(setup, in_cell=True, is_twin="twin" in job.cell.roles))
    if setup.parallel.active and not rank:
        with process.ranks(setup.parallel.processes, partial(_as_rank, job, folder)) as call:
            return call()
    with process.quick_imports():
        from torch._dynamo.utils import set_compilation_metrics_limit

        from sweeper.cell.measure import measure as measure_cell
        from sweeper.cell.sizing import measure_lengths
        from sweeper.loops.task.build import build_rank
    set_compilation_metrics_limit(COMPILATION_RECORDS)
    for name in named_code(job):
        user_code.resolve(name)
    # Now, so that a cell that dies without a result also runs again once that code has changed.
    files.write(folder.cell(job.cell.id).sources, imported_sources(job))
    if "sizing" in job.cell.roles:
        return measure_lengths(job, folder, build_rank(job, rank))
    steps = folder.read_steps(job.prepared.id)
    return measure_cell(job, folder, lambda cleanup: (build_rank(job, rank, cleanup), steps))


def _as_rank(job: Job, folder: Folder, rank: Rank) -> Handler:
    return partial(measure, job, folder, rank)


def _retimed(folder: Folder, cell_id: str, offload: bool, rank: Rank) -> Handler:
    job = folder.revealed(folder.cell(cell_id).read_job())
    process.before_import(job.cell.choice.setup)
    if not named_code(job):
        preload.import_common()  # here all cells import at once; their first turns come one by one
    with process.quick_imports():
        from sweeper.cell.timing import RetimedCell
        from sweeper.loops.task.build import build_rank
    return RetimedCell(partial(build_rank, job, rank), folder.read_steps(job.prepared.id).timed, offload).take_turn

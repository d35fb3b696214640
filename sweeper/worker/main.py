"""The worker that measures one cell.

Usage: python -m sweeper.worker.main FOLDER CELL_ID
"""

import faulthandler
import os
import sys
from functools import partial
from pathlib import Path

from sweeper import user_code
from sweeper.errors import is_disk_full
from sweeper.records import Folder, Job, Result, files
from sweeper.records.nodes import Node
from sweeper.records.results import EXIT_DISK_FULL
from sweeper.worker import command, nodes, process
from sweeper.worker.process import Handler, Rank
from sweeper.worker.retiming import retime
from sweeper.worker.sources import imported_sources, named_code

COMPILATION_RECORDS = 10_000  # dynamo keeps only the last 64, and a cell warns of every function that stayed eager


def run(job: Job, folder: Folder, rank: Rank | None = None) -> Result:
    result = process.attempt(partial(_run, job, folder, rank))
    result.sources |= imported_sources(job)
    return result


def _run(job: Job, folder: Folder, rank: Rank | None) -> Result:
    if job.cell.contenders:
        return retime(job, folder)
    setup = job.cell.choice.setup
    if job.prepared.workload.command:
        if not (job.cell.choice.is_script or "survey" in job.cell.roles):
            setup.require_support(job.prepared.context(setup, is_twin="twin" in job.cell.roles))  # saves a start-up
        with command.started(job, folder) as ask:
            return ask(None)
    process.before_import(setup)
    setup.require_support(job.prepared.context(setup, in_cell=True, is_twin="twin" in job.cell.roles))
    if setup.parallel.active and not rank:
        with process.ranks(setup.parallel.processes, partial(_as_rank, job, folder)) as call:
            return call()
    with process.quick_imports():
        from torch._dynamo.utils import set_compilation_metrics_limit

        from sweeper.worker.cell import measure
        from sweeper.worker.sizing import measure_lengths
        from sweeper.worker.training import init_process_group
    set_compilation_metrics_limit(COMPILATION_RECORDS)
    for name in named_code(job):
        user_code.resolve(name)
    # Now, so that a cell that dies without a result also runs again once that code has changed.
    files.write(folder.cell(job.cell.id).sources, imported_sources(job))
    if rank:
        init_process_group(rank, job.prepared.machine.kind)
    return (measure_lengths if "sizing" in job.cell.roles else measure)(job, folder)


def _as_rank(job: Job, folder: Folder, rank: Rank) -> Handler:
    return partial(run, job, folder, rank)


def _run_on_nodes(job: Job, folder: Folder, node: Node) -> Result:
    """Run the cell from its head. On another node, serve the head, and return only if it cannot be reached."""
    place = folder.cell(job.cell.id)
    if not node.is_head:
        try:
            head = nodes.connect(node, place)
        except OSError as error:
            return Result("crashed", f"{node.name} cannot connect to {node.head} at {node.head_address}: {error}")
        process.serve_head(head)
    if not (peers := nodes.accept_peers(node, place)):
        return files.read(place.outcome, Result)
    process.peers[:] = peers
    result = run(job, folder)
    if result.status == "ok":
        names = ", ".join([node.name, *(peer.node.name for peer in peers)])
        result.proofs.append(f"nodes: {job.cell.processes // node.count} of its processes ran on each of {names}")
    return result


def main(path: str, cell_id: str) -> None:
    faulthandler.enable()  # a segfault then leaves a traceback in the log
    folder = Folder(Path(path))
    job = folder.cell(cell_id).read_job()
    process.enter_cwd(job.cwd)
    process.share_caches()
    try:
        files.write(
            folder.cell(cell_id).outcome,
            _run_on_nodes(job, folder, node) if (node := Node.here()) else run(job, folder),
        )
    except OSError as error:
        if is_disk_full(error):
            os._exit(EXIT_DISK_FULL)
        raise
    process.exit_now()


if __name__ == "__main__":
    main(*sys.argv[1:])

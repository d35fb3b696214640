"""The worker that measures one cell, or in a search, one after another.

Usage: python -m sweeper.worker.main FOLDER CELL_ID
"""

import faulthandler
import os
import sys
import time
from functools import partial
from pathlib import Path

from sweeper.errors import is_disk_full
from sweeper.loops import jobs
from sweeper.records import Folder, Job, Result, files
from sweeper.records.nodes import Node
from sweeper.records.results import EXIT_DISK_FULL
from sweeper.runtime import nodes, process
from sweeper.worker.retiming import retime

POLL_S = 0.02
PATIENCE_S = 120


def run(job: Job, folder: Folder) -> Result:
    if job.cell.contenders:
        return process.attempt(partial(retime, job, folder))
    return jobs.measure(job, folder)


def _go_on(job: Job, folder: Folder) -> None:
    """Measure this cell, and then each that the supervisor names."""
    named = folder.cell(job.cell.id).next_cell
    with jobs.one_after_another() as measure:
        while (result := measure(job, folder)).goes_on:
            files.write(folder.cell(job.cell.id).outcome, result)
            deadline = time.monotonic() + PATIENCE_S
            while not named.exists():
                if time.monotonic() > deadline:  # the supervisor has been killed
                    return
                time.sleep(POLL_S)
            path, cell_id = files.read(named, list[str])
            folder = Folder(Path(path))
            job = folder.cell(cell_id).read_job()
            named.unlink()
    files.write(folder.cell(job.cell.id).outcome, result)


def _run_on_nodes(job: Job, folder: Folder, node: Node) -> Result:
    """Run the cell from its head. On another node, serve the head, and return only if it cannot be reached."""
    place = folder.cell(job.cell.id)
    if not node.is_head:
        try:
            head = nodes.connect(node, place)
        except OSError as error:
            return Result("crashed", f"{node.name} cannot connect to {node.head} at {node.head_address}: {error}")
        process.serve_head(head)
    peers = nodes.accept_peers(node, place)
    if not peers:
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
        node = Node.here()
        if node:
            files.write(folder.cell(cell_id).outcome, _run_on_nodes(job, folder, node))
        elif job.goes_on:
            _go_on(job, folder)
        else:
            files.write(folder.cell(cell_id).outcome, run(job, folder))
    except OSError as error:
        if is_disk_full(error):
            os._exit(EXIT_DISK_FULL)
        raise
    process.exit_now()


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The driver: prepare the workloads, then run a sweep's stages, either waiting for them or detached on SLURM."""

import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Protocol

from sweeper.errors import BadInput, SchedulerError
from sweeper.launch import locks, processes, sbatch, tracking
from sweeper.launch.progress import Progress
from sweeper.launch.slurm import SlurmLauncher
from sweeper.launch.stages import judged, stage
from sweeper.records import Folder, Manifest, Prepared, PrepareRequest, Steps, files
from sweeper.records.nodes import refresh
from sweeper.redaction import Vault, redact
from sweeper.report import outputs


class Launcher(Protocol):
    poll_s: float

    def submit(self, cell_ids: list[str]) -> None: ...

    def poll(self) -> set[str]:
        """Return the cells still queued or running. Every other started cell has a result by then."""

    def cancel(self) -> None: ...


def prepare(order: PrepareRequest, vault: Vault) -> list[tuple[Prepared, Steps]]:
    """Prepare the workloads, and read their steps. Bad input leaves no files behind."""
    with tempfile.TemporaryDirectory(prefix="sweeper-") as name:
        scratch = Folder(Path(name))
        workloads = prepare_in(scratch, files.mapped(order, vault.reveal))
        for prepared in workloads:
            prepared.workload = files.mapped(prepared.workload, vault.hide)
        return [(prepared, scratch.read_steps(prepared.id)) for prepared in workloads]


def prepare_in(scratch: Folder, order: PrepareRequest) -> list[Prepared]:
    """Run the worker that prepares workloads, in a subprocess since it imports torch."""
    order_path = scratch.path / "order.json"
    reply_path = scratch.path / "reply.json"
    files.write(order_path, order)
    quiet = {"TRANSFORMERS_VERBOSITY": "error", "PYTHONWARNINGS": "ignore"}
    if order.dry_run or not sys.stderr.isatty():  # show progress bars only for weights, and only on a terminal
        quiet["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    # Send what the user's modules print on import to stderr, since stdout is for the report.
    worker = processes.start("sweeper.worker.prepare", order_path, reply_path, scratch.path, env=quiet, stdout=2)
    try:
        code = worker.wait()
    finally:
        processes.kill_group(worker.pid)
    if not reply_path.exists():
        raise BadInput(f"Preparing the model and the data failed with status {code}.")
    reply: list[Prepared] | str = files.read(reply_path, list[Prepared] | str)  # type: ignore[arg-type]
    if isinstance(reply, str):
        raise BadInput(redact(reply))
    return reply


def drive(folder: Folder, manifest: Manifest, launcher: Launcher, of_survey: Launcher | None = None) -> None:
    """Submit stage after stage and wait for each. An interruption cancels the running cells.

    `of_survey` has a job that is already going on with the search.
    """
    launchers = list(filter(None, [of_survey, launcher]))
    with Progress(folder, manifest) as progress:
        try:
            for each in launchers:  # jobs may also have outlived an earlier driver
                _wait(each, progress)
            while cell_ids := stage(folder, manifest):
                launcher.submit(cell_ids)
                progress.expect(cell_ids)
                _wait(launcher, progress)
        except SchedulerError:
            raise
        except BaseException:
            folder.stop.unlink(missing_ok=True)
            for each in launchers:
                each.cancel()
                _wait(each, progress)
            raise


def _wait(launcher: Launcher, progress: Progress) -> None:
    while in_flight := launcher.poll():
        if progress.folder.stop.exists():
            raise KeyboardInterrupt
        progress.update(in_flight)
        time.sleep(launcher.poll_s)
    progress.update(set())


def advance_detached(folder: Folder, manifest: Manifest, launcher: SlurmLauncher) -> int:
    """Submit the next stage and a follow-up job, and return the number of cells in flight."""
    while True:
        in_flight = launcher.poll()
        if launcher.late:
            time.sleep(launcher.poll_s)
        elif in_flight:
            launcher.follow_with(partial(follow_up, launcher.folder, sbatch.variables_to_hand_on()))
            return len(in_flight)
        elif cell_ids := stage(folder, manifest):
            launcher.submit(cell_ids)
        else:
            return 0


def follow_up(folder: Folder, variables: dict[str, str]) -> None:
    """The small job that runs after each detached stage: it submits the next stage and updates the report."""
    os.environ.update(variables)
    refresh(folder.path)
    with locks.driving(folder, wait=True):
        vault = folder.read_vault()
        manifest = folder.read_manifest(vault)
        folder.write_vault(vault)
        launcher = SlurmLauncher(folder, manifest.settings)
        launcher.record.follow_up = None
        try:
            advance_detached(folder, manifest, launcher)
        except SchedulerError as error:  # some clusters let no compute node submit
            launcher.record.refusal = str(error)
        launcher.save()
        outputs.write(folder, manifest, judged(folder, manifest))
        if not (launcher.record.follow_up or launcher.record.refusal):  # the sweep has ended
            tracking.track(folder, manifest.settings.tracker)

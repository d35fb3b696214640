"""launcher=slurm: submit each stage as a job array, and find out what became of its jobs."""

import os
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import submitit
from submitit.core.utils import FailedJobError, JobPaths

from sweeper.config import Settings
from sweeper.errors import SchedulerError
from sweeper.launch import logs, sbatch
from sweeper.launch.supervisor import CANCELLED, Supervisor, finish
from sweeper.records import Folder, Result, files

LARGEST_ARRAY = 1000  # SLURM's default MaxArraySize refuses more
SQUEUE_EVERY_S = 5  # result files are looked at more often: they cost the controller nothing
RETRY_PAUSES_S = (1, 2, 5, 15, 30, 60)  # a busy controller drops requests now and then

# A final state, the words that slurmstepd leaves in the log for it, and what it means for the cell.
ENDINGS = (
    ("TIMEOUT", "DUE TO TIME LIMIT", Result("timeout", "it reached SLURM's time limit; raise launcher.time_min")),
    ("OUT_OF_MEMORY", "oom-kill", Result("oom", "SLURM ended it for lack of memory; raise launcher.mem_gb")),
    ("PREEMPTED", "DUE TO PREEMPTION", Result("preempted", "SLURM gave its node to another job")),
    ("NODE_FAIL", "DUE TO NODE FAILURE", Result("lost", "its node failed")),
    ("CANCELLED", "CANCELLED AT", Result("cancelled", "its SLURM job was cancelled")),
)
FINAL = {state for state, _, _ in ENDINGS} | {"BOOT_FAIL", "COMPLETED", "DEADLINE", "FAILED", "REVOKED"}


@dataclass
class Submissions:
    """The content of slurm.json, through which a later process takes over the jobs."""

    cells: dict[str, str] = field(default_factory=dict)  # cell id -> job id, until the cell has its final result
    follow_up: str | None = None
    refusal: str | None = None  # why a follow-up job could not submit the next stage


class SlurmLauncher:
    poll_s = 0.5

    def __init__(self, folder: Folder, settings: Settings) -> None:
        self.folder = folder
        self.settings = settings
        # By the path, so that a copy of a folder never touches the jobs of the original.
        self.name = f"sweeper-{files.digest(str(folder.path.resolve()))[:10]}"
        record = files.read_if_intact(folder.submissions, Submissions)
        self.record = record or Submissions()
        # If the record is damaged, its jobs can still be found by their name.
        self.may_have_jobs = bool(record.cells) if record else folder.submissions.exists()
        self.asked_at = -float("inf")
        self.cancelled = False

    def live_jobs(self) -> dict[str, str]:
        return {job: state for job, state in job_states(self.name).items() if state not in FINAL}

    def submit(self, cell_ids: list[str]) -> None:
        by_needs: dict[tuple[int, float], list[str]] = {}  # an array's tasks all get the same resources
        for cell_id in cell_ids:
            cell = self.folder.cell(cell_id).read_job().cell
            by_needs.setdefault((cell.processes, cell.host_gb), []).append(cell_id)
        for needs, alike in by_needs.items():
            for start in range(0, len(alike), LARGEST_ARRAY):
                chunk = alike[start : start + LARGEST_ARRAY]
                tasks = [Supervisor(self.folder, cell_id, self.settings.launcher.timeout_s) for cell_id in chunk]
                job_ids = self._sbatch(tasks, sbatch.for_cells(self.settings, *needs))
                self.record.cells.update(zip(chunk, job_ids, strict=True))
                self.save()

    def follow_with(self, task: Callable[[], None]) -> None:
        self.record.follow_up = self._sbatch([task], sbatch.for_follow_up(self.settings.launcher))[0]
        self.save()

    def poll(self) -> set[str]:
        before = len(self.record.cells)
        states = None
        if self.record.cells and time.monotonic() > self.asked_at + SQUEUE_EVERY_S:
            states, self.asked_at = job_states(self.name), time.monotonic()
        for cell_id, job_id in list(self.record.cells.items()):
            result = self.folder.cell(cell_id).read_result()
            # A supervisor sees only a signal. Whether that was a time limit or scancel, SLURM knows.
            if not result or result.status == "preempted":
                if states is None or states.get(job_id, "COMPLETED") not in FINAL:
                    continue
                self._write_result(cell_id, job_id, states.get(job_id), result)
            del self.record.cells[cell_id]
        if len(self.record.cells) != before:
            self.save()
        return set(self.record.cells)

    def cancel(self) -> None:
        self.cancelled, self.asked_at = True, -float("inf")
        _run_slurm_command("scancel", f"--name={self.name}")

    def cancel_strays(self) -> None:
        """Cancel unrecorded jobs, left by a driver that died between sbatch and `save`. Their cells are resubmitted."""
        if strays := self.live_jobs().keys() - self.record.cells.values():
            _run_slurm_command("scancel", f"--name={self.name}", *sorted(strays))

    def save(self) -> None:
        files.write(self.folder.submissions, self.record)

    def _write_result(self, cell_id: str, job_id: str, state: str | None, own: Result | None) -> None:
        job_log = logs.tail(JobPaths(self.folder.jobs, job_id, task_id=0).stdout)
        lost = Result("lost", f"its SLURM job {job_id} ended without a result")
        result = CANCELLED if self.cancelled else result_of_ending(state, job_log or "") or own or lost
        finish(self.folder.cell(cell_id), replace(result, log_tail=job_log))

    def _sbatch(self, tasks: Sequence[Callable[[], None]], options: dict[str, Any]) -> list[str]:
        """Submit an array that starts after all jobs in flight, so that `parallelism` holds across arrays."""
        if not (shutil.which("sbatch") and shutil.which("srun")):
            raise SchedulerError("sbatch and srun are not both on PATH: this is not a SLURM cluster's node.")
        earlier = sorted({job_id.partition("_")[0] for job_id in self.record.cells.values()})
        executor = submitit.SlurmExecutor(self.folder.jobs, max_num_timeout=0)
        dependency = ":".join(["afterany", *earlier]) if earlier else None
        executor.update_parameters(job_name=self.name, dependency=dependency, **options)
        try:
            with _outside_any_allocation():
                return [job.job_id for job in executor.submit_array(list(tasks))]
        except FailedJobError as error:
            raise SchedulerError(f"SLURM refused the jobs: {str(error).strip()}") from error


@contextmanager
def _outside_any_allocation() -> Iterator[None]:
    """Hide SLURM_* variables, since inheriting SLURM_MEM_* kills a job. Keep those that users set themselves."""
    kept = {name: value for name, value in os.environ.items() if re.match(r"SLURM_CONF|SLURM_JWT|SBATCH_", name)}
    with submitit.helpers.clean_env():
        os.environ.update(kept)
        yield


def job_states(name: str) -> dict[str, str]:
    """State by job id, from squeue: many clusters have no sacct. squeue forgets a job minutes after it ends."""
    listing = _run_slurm_command("squeue", "--noheader", "--array", "--states=all", f"--name={name}", "--format=%i %T")
    return dict(line.split() for line in listing.splitlines())


def result_of_ending(state: str | None, log_tail: str) -> Result | None:
    """The cell's result if SLURM ended its job, going by the job's state or else its log."""
    for final, words, result in ENDINGS:
        if state == final if state else words in log_tail:
            return result
    return None


def _run_slurm_command(*command: str) -> str:
    for pause in (*RETRY_PAUSES_S, 0):
        try:
            done = subprocess.run(command, capture_output=True, text=True, start_new_session=True)
        except FileNotFoundError:
            raise SchedulerError(f"{command[0]} is not on PATH: this is not a SLURM cluster's node.") from None
        if done.returncode == 0:
            return done.stdout
        if not any(sign in done.stderr for sign in ("timed out", "Unable to contact", "temporarily")):
            break
        time.sleep(pause)
    raise SchedulerError(f"{command[0]} failed: {done.stderr.strip()}\nOnce it works, run sweeper resume.")

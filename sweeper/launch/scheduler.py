"""Call sbatch, squeue, scancel and sinfo so that no default of the user's or the site's changes their answers."""

import io
import os
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import submitit
from submitit.core.utils import FailedJobError

from sweeper.errors import SchedulerError
from sweeper.launch import sbatch

T = TypeVar("T")

RETRY_PAUSES_S = (1, 2, 5, 15, 30, 60)  # a busy controller drops requests now and then
FINAL = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED"}
FINAL |= {"REVOKED", "TIMEOUT"}
NO_ANSWER = re.compile(r"timed out|Unable to contact|Zero Bytes were transmitted|in standby mode")
BUSY = re.compile(r"temporarily")  # as when the cluster has MaxJobCount jobs
NOTHING_TO_SHOW = re.compile(r"Invalid job id|already completing or completed")
OUT_OF_SERVICE = re.compile(r"down|drain|fail|inval|future")  # not idle~, which is powered down and starts on demand
# The reasons of a pending job that is itself over a limit. Waiting does not help it.
OVER_A_LIMIT = re.compile(
    r"Partition(Config|TimeLimit|NodeLimit|M..Nodes)|(QOS|Assoc)Max\w+Per(Job|Node)(Limit)?|QOSMin\w+|QOSNotAllowed"
    r"|AccountNotAllowed|BadConstraints|MaxMemPerLimit"
)


class Refused(SchedulerError):
    """sbatch answered, and did not take the jobs."""


@dataclass(frozen=True)
class JobState:
    state: str
    partition: str
    reason: str  # why it is pending
    script: str

    @property
    def is_live(self) -> bool:
        return self.state not in FINAL

    @property
    def is_over_a_limit(self) -> bool:
        """The reason of a job with several partitions speaks of only one of them."""
        return self.state == "PENDING" and "," not in self.partition and bool(OVER_A_LIMIT.fullmatch(self.reason))


@dataclass
class Scheduler:
    """The jobs of one sweep."""

    name: str
    folder: Path  # of their scripts and logs
    cluster: str | None  # null: this machine's own

    def submit(self, tasks: Sequence[Callable[[], None]], options: sbatch.Options) -> list[str]:
        """Submit one job or an array, and return the ids. From then on, `cluster` is the one that took them."""
        if not (shutil.which("sbatch") and shutil.which("srun")):
            raise SchedulerError("sbatch and srun are not both on PATH: this is not a SLURM cluster's node.")
        others = options["additional_parameters"] | ({"clusters": self.cluster} if self.cluster else {})
        variables = sbatch.variables_beside(options | {"additional_parameters": others})
        wanted = {name: value for name, value in others.items() if value is not False}
        executor = submitit.SlurmExecutor(self.folder, max_num_timeout=0)
        executor.update_parameters(job_name=self.name, **options | {"additional_parameters": wanted})

        def attempt() -> list[str]:
            try:
                # Inheriting SLURM_MEM_* from an enclosing job kills a job. submitit would print each refusal.
                with submitit.helpers.clean_env(), redirect_stderr(io.StringIO()):
                    os.environ.update(variables)
                    return [job.job_id for job in executor.submit_array(list(tasks))]
            except FailedJobError as error:
                _remove_drafts(self.folder)  # so a job that SLURM took without answering finds no task, and ends
                kind = SchedulerError if NO_ANSWER.search(str(error)) else Refused
                raise kind(f"SLURM refused the jobs: {str(error).strip()}") from error

        job_ids = _patiently(attempt)
        if self.cluster == "all" or "," in (self.cluster or ""):
            which = f"--jobs={job_ids[0].partition('_')[0]}"
            rows = self._ask("squeue", "--states=all", which, "--Format=Cluster:|,Command:")
            self.cluster = next(row[0] for row in rows if self._owns("|".join(row[1:])))
        return job_ids

    def jobs(self, known_ids: Collection[str] = ()) -> dict[str, JobState]:
        """The jobs by id, from squeue: many clusters have no sacct. squeue forgets a job minutes after it ends."""
        found = self._squeue(f"--name={self.name}")
        missing = {job_id.partition("_")[0] for job_id in known_ids if job_id not in found}
        if missing:
            renamed = self._squeue(f"--jobs={','.join(missing)}")  # as by a site's plugin
            found |= {job_id: job for job_id, job in renamed.items() if self._owns(job.script)}
        return found

    def user_has_other_jobs(self) -> bool:
        """Whether any of the user's jobs will leave the queue while this process waits."""
        own = os.environ.get("SLURM_JOB_ID")
        return any(job.is_live and key != own for key, job in self._squeue(f"--user={os.getuid()}").items())

    def cancel(self, job_ids: Collection[str]) -> None:
        if job_ids:
            _run("scancel", *self._on_cluster(), *sorted(job_ids))

    def cancel_by_name(self) -> None:
        _run("scancel", *self._on_cluster(), f"--name={self.name}")

    def nodes(self, partition: str | None) -> dict[str, bool]:
        """Whether each node of these partitions, or of all, is in service. Empty if the site does not show them."""
        rows = (row for row in self._ask("sinfo", "--Node", "--format=%N|%R|%T") if len(row) == 3)
        wanted = (row for row in rows if not partition or row[1] in partition.split(","))
        return {node: not OUT_OF_SERVICE.match(state) for node, _, state in wanted}

    def _squeue(self, which: str) -> dict[str, JobState]:
        # In a federation, a job that started on a sibling cluster is listed here too, as REVOKED.
        rows = self._ask("squeue", "--array", "--federation", "--states=all", which, "--format=%i|%T|%P|%r|%o")
        jobs = [(row[0], JobState(row[1], row[2], row[3], "|".join(row[4:]))) for row in rows if len(row) > 4]
        return dict(sorted(jobs, key=lambda pair: pair[1].state != "REVOKED"))

    def _ask(self, client: str, *arguments: str) -> list[list[str]]:
        """The fields of each line. --all includes hidden partitions."""
        listing = _run(client, "--noheader", "--all", *self._on_cluster(), *arguments)
        return [line.strip().split("|") for line in listing.splitlines()]

    def _owns(self, script: str) -> bool:
        """An id alone proves nothing: SLURM reuses them, and a copy of a folder records those of the original."""
        return Path(script).parent == self.folder.resolve()

    def _on_cluster(self) -> list[str]:
        return [f"--clusters={self.cluster}"] if self.cluster else []


def _run(*command: str) -> str:
    """Run a client without the variables that would filter its jobs, such as SQUEUE_PARTITION or SCANCEL_STATE."""
    filters = ("SQUEUE_", "SCANCEL_", "SINFO_", "SLURM_CLUSTERS", "SLURM_TIME_FORMAT")
    env = {name: value for name, value in os.environ.items() if not name.startswith(filters)}
    try:
        return _patiently(partial(_run_once, command, env))
    except FileNotFoundError:
        raise SchedulerError(f"{command[0]} is not on PATH: this is not a SLURM cluster's node.") from None


def _run_once(command: Sequence[str], env: dict[str, str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, env=env, start_new_session=True)
    if done.returncode and not NOTHING_TO_SHOW.search(done.stderr):
        raise SchedulerError(f"{command[0]} failed: {done.stderr.strip()}\nOnce it works, run sweeper resume.")
    return done.stdout


def _patiently(request: Callable[[], T]) -> T:
    """Repeat a request while the controller does not answer."""
    for pause in RETRY_PAUSES_S:
        try:
            return request()
        except SchedulerError as error:
            if isinstance(error, Refused) or not (NO_ANSWER.search(str(error)) or BUSY.search(str(error))):
                raise
        time.sleep(pause)
    return request()


def _remove_drafts(folder: Path) -> None:
    """Delete the files that submitit names at random until it has a job's id."""
    for path in folder.iterdir():
        if re.fullmatch(r"[\da-f]{32}\.pkl|\.submission_file_\w+\.sh", path.name) and not path.is_symlink():
            path.unlink()

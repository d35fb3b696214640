"""launcher=slurm: feed a stage's cells to the queue as job arrays, and find out what became of their jobs."""

import math
import re
import time
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field

from submitit.core.utils import JobPaths

from sweeper.config import Settings
from sweeper.errors import SchedulerError
from sweeper.launch import logs, sbatch
from sweeper.launch.endings import result_of_ending
from sweeper.launch.scheduler import BUSY, JobState, Refused, Scheduler
from sweeper.launch.supervisor import CANCELLED, Supervisor, finish
from sweeper.records import INTERRUPTED, Folder, Result, files
from sweeper.records.nodes import LATE_FILES_S, refresh
from sweeper.report.terminal import console, say

LARGEST_ARRAY = 1000  # SLURM's default MaxArraySize refuses more
SQUEUE_EVERY_S = 5  # result files are looked at more often: they cost the controller nothing
FULL_QUEUE_PAUSE_S = 20  # before sbatch is tried again, unless one of the sweep's jobs ends sooner
SUBMIT_LIMIT = re.compile(r"Submit\w*Job")  # as in QOSMaxSubmitJobPerUserLimit
NO_GPU = "A follow-up job asks for one CPU and no GPU: set launcher.follow_up_partition to one that takes it."

Needs = tuple[int, float]  # a cell's processes and host memory; an array's tasks all get the same


@dataclass
class Submissions:
    """The content of slurm.json, through which a later process takes over the jobs."""

    cells: dict[str, str] = field(default_factory=dict)  # cell id -> job id, until the cell has its final result
    follow_up: str | None = None
    refusal: str | None = None  # why a follow-up job could not submit the next stage
    waiting: dict[str, Needs] = field(default_factory=dict)  # the cells for which the queue has no room yet
    cluster: str | None = None  # the one that took the jobs, if it was named or chosen among several


class SlurmLauncher:
    poll_s = 0.5

    def __init__(self, folder: Folder, settings: Settings) -> None:
        self.folder = folder
        self.settings = settings
        # By the path, so that a copy of a folder never touches the jobs of the original.
        self.name = f"sweeper-{files.digest(str(folder.path.resolve()))[:10]}"
        record = files.read_if_intact(folder.submissions, Submissions)
        self.record = record or Submissions(cluster=sbatch.clusters(settings.launcher))
        self.scheduler = Scheduler(self.name, folder.jobs, self.record.cluster)
        # If the record is damaged, its jobs can still be found by their name.
        self.may_have_jobs = bool(record.cells) if record else folder.submissions.exists()
        self.asked_at = -math.inf
        self.cancelled = False
        self.late: dict[str, float] = {}  # by cell: when its job was seen to have ended, with its files yet to show
        self.accepted: set[Needs] = set()
        self.full_until = -math.inf
        self.live_when_full = 0

    def live_jobs(self) -> dict[str, JobState]:
        """The jobs that are queued or running. A follow-up job that can never start counts as refused instead."""
        jobs = self._in_queue()
        key = self.record.follow_up
        if key in jobs and jobs[key].is_over_a_limit:
            self.record.refusal = f"SLURM would never start the job for that: {jobs.pop(key).reason}. {NO_GPU}"
        return jobs

    def submit(self, cell_ids: list[str]) -> None:
        self.folder.private_jobs()
        self._choose_cluster()
        self._require_nodes()
        for cell_id in cell_ids:
            cell = self.folder.cell(cell_id).read_job().cell
            self.record.waiting[cell_id] = cell.processes, cell.host_gb
        self._feed()
        self.asked_at = -math.inf  # to learn at once of a job that can never start

    def poll(self) -> set[str]:
        before = deepcopy(self.record)
        # Read before squeue is asked: a job that is still running after such a result was not ended by SLURM.
        results = {cell_id: self.folder.cell(cell_id).read_result() for cell_id in self.record.cells}
        for cell_id, result in results.items():
            has_ended = result and result.status not in INTERRUPTED and not result.goes_on
            if result and has_ended and self.folder.cell(cell_id).is_intact(result):
                self._forget(cell_id)
        if (self.record.cells or self.record.waiting) and time.monotonic() > self.asked_at + SQUEUE_EVERY_S:
            jobs = self.scheduler.jobs(self.record.cells.values())
            self.asked_at = time.monotonic()
            for cell_id, job_id in list(self.record.cells.items()):
                self._look_at(cell_id, jobs.get(job_id), results[cell_id])
            self._withdraw_hopeless(jobs)
            if time.monotonic() > self.full_until or sum(job.is_live for job in jobs.values()) < self.live_when_full:
                self._feed()
        if self.record != before:
            self.save()
        return {*self.record.cells, *self.record.waiting}

    def follow_with(self, task: Callable[[], None]) -> None:
        """Submit a small job that starts after those in flight. In a full queue, it takes the last cell's place."""
        if not self.record.cells:
            raise SchedulerError("Your other jobs fill SLURM's queue. Wait for room with launcher.detach=false.")
        while True:
            arrays = sorted({job_id.partition("_")[0] for job_id in self.record.cells.values()})
            options = sbatch.for_follow_up(self.folder.revealed(self.settings.launcher)) | {
                "dependency": ":".join(["afterany", *arrays])
            }
            try:
                (self.record.follow_up,) = self.scheduler.submit([task], options)
                self.save()
                return
            except Refused as error:
                if not SUBMIT_LIMIT.search(str(error)):
                    raise SchedulerError(f"{error}\n{NO_GPU}") from error
                if len(self.record.cells) == 1:
                    advice = "There is no room for a cell and the job that follows it: use launcher.detach=false."
                    raise SchedulerError(f"{error}\n{advice}") from error
                self._take_back(next(reversed(self.record.cells)))

    def cancel(self) -> None:
        self.cancelled = True
        self.asked_at = -math.inf
        self.record.waiting.clear()
        self.scheduler.cancel_by_name()
        self.scheduler.cancel(self._in_queue())  # any that were renamed
        self.record.follow_up = None
        self.save()

    def cancel_strays(self) -> None:
        """Drop what an earlier driver had yet to submit or to record. Those cells are submitted again."""
        self.record.waiting.clear()
        self.scheduler.cancel(self._in_queue().keys() - self.record.cells.values())

    def save(self) -> None:
        self.record.cluster = self.scheduler.cluster
        files.write(self.folder.submissions, self.record)

    def _in_queue(self) -> dict[str, JobState]:
        known = [*self.record.cells.values(), *filter(None, [self.record.follow_up])]
        return {job_id: job for job_id, job in self.scheduler.jobs(known).items() if job.is_live}

    def _choose_cluster(self) -> None:
        """Keep a sweep on the cluster that took its first jobs, while the settings allow that one."""
        allowed = sbatch.clusters(self.settings.launcher)
        chosen = self.scheduler.cluster
        if not (self.record.cells or (chosen and allowed and {chosen, "all"} & set(allowed.split(",")))):
            self.scheduler.cluster = allowed

    def _require_nodes(self) -> None:
        wanted = self.settings.launcher.nodes
        partition = sbatch.setting(self.settings.launcher, "partition")
        if wanted > 1 and 0 < (count := len(self.scheduler.nodes(partition))) < wanted:
            where = f"the partition {partition}" if partition else "the cluster"
            raise SchedulerError(f"launcher.nodes is {wanted}, but {where} has only {count}.")

    def _feed(self) -> None:
        """Submit waiting cells while `parallelism` and SLURM leave room.

        A refused array is halved. That finds a limit wherever it is set: slurm.conf, a QOS, an account or a plugin.
        """
        waiting = self.record.waiting
        launcher = self.settings.launcher
        largest = LARGEST_ARRAY
        is_last_try = False
        while waiting and len(self.record.cells) < launcher.parallelism:
            needs = next(iter(waiting.values()))
            room = launcher.parallelism - len(self.record.cells) if self.record.cells else largest  # one limits itself
            chunk = [cell_id for cell_id in waiting if waiting[cell_id] == needs][: min(room, largest)]
            tasks = [Supervisor(self.folder, cell_id, launcher.timeout_s) for cell_id in chunk]
            try:
                job_ids = self.scheduler.submit(tasks, sbatch.for_cells(self.folder.revealed(self.settings), *needs))
            except Refused as error:
                if len(chunk) == 1 and self._will_have_room(error, needs):
                    self._wait_for_room()
                    return
                if len(chunk) == 1 and is_last_try:
                    raise
                # A single job is tried twice, since the one in its way may have ended just now.
                largest = max(1, len(chunk) // 2)
                is_last_try = len(chunk) == 1
                continue
            is_last_try = False
            self.accepted.add(needs)
            self.record.cells.update(zip(chunk, job_ids, strict=True))
            for cell_id in chunk:
                del waiting[cell_id]
            self.save()

    def _will_have_room(self, refusal: Refused, needs: Needs) -> bool:
        """Whether the end of some job can cure the refusal of a single one."""
        if SUBMIT_LIMIT.search(str(refusal)):
            return self.scheduler.user_has_other_jobs()
        return bool(BUSY.search(str(refusal)) or (needs in self.accepted and self.live_jobs()))

    def _wait_for_room(self) -> None:
        if self.full_until == -math.inf:
            say(console(stderr=True), "SLURM takes no more jobs for now. The rest follow as the queue drains.")
        self.full_until, self.live_when_full = time.monotonic() + FULL_QUEUE_PAUSE_S, len(self.live_jobs())
        self.save()

    def _take_back(self, cell_id: str) -> None:
        """Cancel a cell's job, and let the cell wait again."""
        job_id = self.record.cells[cell_id]
        place = self.folder.cell(cell_id)
        self.scheduler.cancel([job_id])
        while job_id in self.live_jobs():
            time.sleep(self.poll_s)
        self._forget(cell_id)
        refresh(place.path)
        result = place.read_result()
        if not result or result.status in INTERRUPTED:
            place.result.unlink(missing_ok=True)
            cell = place.read_job().cell
            self.record.waiting[cell_id] = cell.processes, cell.host_gb
        self.save()

    def _look_at(self, cell_id: str, job: JobState | None, own: Result | None) -> None:
        if not (job and job.is_live):
            self._settle(cell_id, job.state if job else None)
        elif job.state == "RUNNING" and own and own.status == "lost":  # it waits for a node that has gone
            self.scheduler.cancel([self.record.cells[cell_id]])
            self._forget(cell_id)

    def _settle(self, cell_id: str, state: str | None) -> None:
        """Give a result to a cell whose job has ended, once its own files have had time to show."""
        place = self.folder.cell(cell_id)
        job_id = self.record.cells[cell_id]
        refresh(place.path, self.folder.jobs)
        own = place.read_result()
        job_log = self._job_log(job_id)
        # A supervisor sees only a signal. Whether that was a time limit or scancel, SLURM knows.
        ending = result_of_ending(state, job_log)
        may_have_written = state == "COMPLETED" or not (state or ending or self.cancelled)
        is_due = time.monotonic() < self.late.setdefault(cell_id, time.monotonic()) + LATE_FILES_S
        if may_have_written and is_due and not (own and place.is_intact(own)):
            return
        if not own or own.status in INTERRUPTED:
            lost = Result("lost", f"its SLURM job {job_id} ended without a result")
            finish(place, CANCELLED if self.cancelled else ending or own or lost, job_log)
        self._forget(cell_id)

    def _withdraw_hopeless(self, jobs: dict[str, JobState]) -> None:
        """Cancel the jobs that SLURM took, but would leave pending for ever."""
        pending = {cell_id: jobs[job_id] for cell_id, job_id in self.record.cells.items() if job_id in jobs}
        pending = {cell_id: job for cell_id, job in pending.items() if job.state == "PENDING"}
        if self.settings.launcher.nodes > 1:
            for partition in {job.partition for job in pending.values()}:
                self._give_up_without_nodes(
                    [key for key, job in pending.items() if job.partition == partition], partition
                )
        if over := [
            cell_id for cell_id, job in pending.items() if job.is_over_a_limit and cell_id in self.record.cells
        ]:
            self._withdraw(over)
            job = pending[over[0]]
            cell = self.folder.cell(over[0]).read_job().cell
            options = sbatch.for_cells(self.settings, cell.processes, cell.host_gb)
            asked = ("nodes", "time", "cpus_per_task", "mem", "gres", "gpus_per_node")
            raise SchedulerError(
                f"SLURM would never start the jobs in the partition {job.partition}: {job.reason}. They ask for "
                f"{' '.join(f'{name}={options[name]}' for name in asked if options.get(name))}.\n"
                "Change launcher.time_min, launcher.nodes or another launcher.* key with sweeper resume."
            )

    def _give_up_without_nodes(self, cell_ids: list[str], partition: str) -> None:
        """End the cells that need more of the partition's nodes than are in service, so that the sweep can end."""
        wanted = self.settings.launcher.nodes
        nodes = self.scheduler.nodes(partition)
        in_service = sum(nodes.values())
        if in_service < wanted <= len(nodes):
            self._withdraw(spread := [key for key in cell_ids if self.folder.cell(key).read_job().cell.processes > 1])
            out = ", ".join(name for name, works in nodes.items() if not works)
            reason = f"it needs {wanted} nodes, and {partition} has {in_service} in service (down or drained: {out})"
            for cell_id in spread:
                finish(self.folder.cell(cell_id), Result("lost", reason))

    def _withdraw(self, cell_ids: list[str]) -> None:
        self.scheduler.cancel([self.record.cells[cell_id] for cell_id in cell_ids])
        for cell_id in cell_ids:
            self._forget(cell_id)
        self.save()

    def _forget(self, cell_id: str) -> None:
        del self.record.cells[cell_id]
        self.late.pop(cell_id, None)

    def _job_log(self, job_id: str) -> str:
        """The end of what SLURM and submitit wrote on each of the job's nodes."""
        tasks = reversed(range(self.settings.launcher.nodes))  # the script's own words are in that of task 0
        tails = (logs.tail(JobPaths(self.folder.jobs, job_id, task_id=task).stdout) for task in tasks)
        return "\n".join(filter(None, tails))

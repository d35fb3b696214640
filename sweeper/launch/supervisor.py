"""What each submitit job runs: start one worker on its GPUs, and make sure that the cell ends with a result.

submitit alone loses exit codes, leaves grandchildren alive and waits for ever after a segfault. A cell on several
nodes has a supervisor and a worker on each.
"""

import math
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from types import FrameType

import psutil

from sweeper.launch import forkserver, locks, logs, processes
from sweeper.launch.endings import MORE_MEMORY
from sweeper.launch.forkserver import Forked
from sweeper.records import CellFolder, Folder, Result, files
from sweeper.records.nodes import LATE_FILES_S, Node, invitation, other_logs, refresh
from sweeper.records.results import PREEMPTED, result_of_exit

POLL_S = 0.25
WORKER = "sweeper.worker.main"
STOP_SIGNALS = (signal.SIGINT, signal.SIGHUP, signal.SIGTERM)
VISIBLE_DEVICES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")  # on ROCm, the second overrides the first
UNEXPLAINED = re.compile(r"(status \d+|(without|had) a result)$")  # a reason that says only that a process has ended
CANCELLED = Result("cancelled", "the sweep was stopped")

Worker = subprocess.Popen[bytes] | Forked


@dataclass(frozen=True)
class Gpu:
    visible_as: str  # in VISIBLE_DEVICES
    uuid: str
    half: int | None = None  # 0 or 1, if another untimed cell may have the other


@dataclass
class Supervisor:
    folder: Folder
    cell_id: str
    timeout_s: float
    gpus: Sequence[Gpu] = ()  # empty on SLURM, which assigns GPUs itself
    driver_pid: int | None = None  # a local job ends with its driver
    fork_server: bytes | None = None  # the address of one that can start this cell's worker

    def __call__(self) -> None:
        self.cell_folder = self.folder.cell(self.cell_id)
        self.stop: Result | None = None
        self.driver = psutil.Process(self.driver_pid) if self.driver_pid else None
        for number in STOP_SIGNALS:
            signal.signal(number, self._on_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        signal.signal(signal.SIGUSR2, lambda *_: None)  # submitit would requeue the job
        processes.adopt_orphans()
        self._await_config()
        self.folder.read_vault()  # so that its secrets are blanked in the log
        node = Node.here()
        if node and not node.is_head:
            self._assist(node.log(self.cell_folder))
            return

        with ExitStack() as self.locks:
            self._lock(self.gpus)
            stop = self._stopped()
            if stop:
                finish(self.cell_folder, stop)
            else:
                self._run()

    def _lock(self, gpus: Sequence[Gpu]) -> None:
        """Take these GPUs in place of any that it holds."""
        self.locks.close()
        for gpu in sorted(gpus, key=lambda gpu: gpu.uuid):  # in one order, or two sweeps could deadlock
            for path, kind in locks.for_gpu(gpu.uuid, gpu.half):
                lock = self.locks.enter_context(locks.opened(path, mode=0o666))
                while not locks.try_lock(lock, kind) and not self._stopped():
                    if not self.cell_folder.result.exists():
                        self.cell_folder.phase.write_text("waiting for another sweep to leave the GPU")
                    time.sleep(POLL_S)

    def _await_config(self) -> None:
        """Wait for the cell's config.

        On NFS, a node may not see the cell's folder yet, or still see that of its last attempt.
        """
        place = self.cell_folder
        deadline = time.monotonic() + LATE_FILES_S
        while not self._stopped() and time.monotonic() < deadline:
            refresh(self.folder.path, place.path.parent, place.path)
            if place.config.exists():
                return
            time.sleep(POLL_S)

    def _assist(self, log: Path) -> None:
        """Run the worker of a node other than the head. The head has the timeout, and writes the result."""
        with self._worker(log) as worker:
            while worker.poll() is None and not (self._stopped() or self.cell_folder.result.exists()):
                time.sleep(POLL_S)
        logs.redact_in_place(log)

    def _run(self) -> None:
        place = self.cell_folder
        start = time.monotonic()
        deadline = start + self.timeout_s
        others = self._others_on_gpus(None)
        place.phase.write_text("starting")
        with self._worker(place.log, deadline) as worker:
            place.pid.write_text(str(worker.pid))
            if place.read_job().goes_on:  # the plan and the judge take a while to import, and the worker is busy now
                import_module("sweeper.launch.going_on")
            result = self._result(worker, place, deadline)
            result.total_s = time.monotonic() - start
            self._note_sharing(result, others, worker)
            if result.goes_on:
                finish(place, result)
                self._go_on(worker, result, deadline)
        if result.goes_on:
            logs.redact_in_place(place.log)
        else:
            finish(place, result)

    def _go_on(self, worker: Worker, result: Result, deadline: float) -> None:
        """Give the worker the search's next cells, while half of the job's time is left."""
        from sweeper.launch.going_on import GoingOn

        job = self.cell_folder.read_job()
        log = self.cell_folder.log
        folder = self._folder_of_search() if "survey" in job.cell.roles else self.folder
        if not folder:
            return
        if any(gpu.half is not None for gpu in self.gpus):  # timed cells follow
            self._lock([replace(gpu, half=None) for gpu in self.gpus])
        search = GoingOn(folder, job)
        while not self._stopped() and (start := time.monotonic()) < deadline - self.timeout_s / 2:
            following = search.job_after(job, result)
            if not following:
                return
            job = following
            place = folder.cell(following.cell.id)
            logged = log.stat().st_size
            others = self._others_on_gpus(worker)
            place.phase.write_text("starting")
            files.write(self.cell_folder.next_cell, [str(folder.path), job.cell.id])
            result = self._result(worker, place, deadline)
            result.total_s = time.monotonic() - start
            self._note_sharing(result, others, worker)
            finish(place, result, logs.since(log, logged))
            if not search.keeps(job, result):
                return

    def _folder_of_search(self) -> Folder | None:
        """Wait for the driver to plan the search from this job's survey. None if it stops the job instead."""
        while not (path := files.read_if_there(self.cell_folder.handover, str)):
            if self._stopped():
                return None
            time.sleep(POLL_S)
        return Folder(Path(path))

    def _result(self, worker: Worker, place: CellFolder, deadline: float) -> Result:
        while worker.poll() is None:
            outcome = files.read_if_there(place.outcome, Result)
            if outcome and outcome.goes_on:
                return outcome
            stop = self._stopped()
            if stop:
                return replace(stop)
            if time.monotonic() > deadline:
                doing = place.phase.read_text()
                return Result("timeout", f"still {doing} after {self.timeout_s:g} s; raise launcher.timeout_s")
            with suppress(subprocess.TimeoutExpired):
                worker.wait(POLL_S)
        result = files.read_if_there(place.outcome, Result) or self._stopped() or result_of_exit(worker.wait())
        if result.status == "oom" and "SIGKILL" in (result.reason or "") and not self.driver:
            return replace(result, reason=f"{result.reason}; {MORE_MEMORY}")  # on SLURM, the limit is the job's own
        return replace(result)

    def _others_on_gpus(self, worker: Worker | None) -> list[str]:
        """The pids of the processes that are not the job's."""
        pids = [pid for gpu in self.gpus for pid in processes_on(gpu)]
        own = {str(each.pid) for each in (worker, *psutil.Process().children(recursive=True)) if each}
        return [pid for pid in pids if pid not in own]

    def _note_sharing(self, result: Result, before: list[str], worker: Worker) -> None:
        others = before + self._others_on_gpus(worker) if result.speed else []
        if others:
            result.warnings.append(
                f"another process (pid {others[0]}) was on its GPU, so it may be faster than it looks. "
                "Choose a free GPU with CUDA_VISIBLE_DEVICES."
            )

    @contextmanager
    def _worker(self, log_path: Path, deadline: float = math.inf) -> Iterator[Worker]:
        """Start the worker. Neither it nor any of its descendants outlives the block."""
        env = dict.fromkeys(VISIBLE_DEVICES, ",".join(gpu.visible_as for gpu in self.gpus)) if self.gpus else {}
        env["TMPDIR"] = str(temporary_folder(self.cell_folder))
        command = WORKER, self.folder.path, self.cell_id

        def give_up() -> bool:
            return bool(self._stopped()) or time.monotonic() > deadline

        remove_tree(Path(env["TMPDIR"]))  # of an attempt that was killed together with its driver
        Path(env["TMPDIR"]).mkdir(mode=0o700)
        with files.open_private(log_path, "ab") as log:
            forked = forkserver.fork(self.fork_server, command, env, log_path, give_up) if self.fork_server else None
            if self.fork_server and not forked:
                log.write(b"The fork server did not answer, so this worker does its own imports.\n")
                log.flush()
            worker = forked or processes.start(*command, env=env, stdout=log, stderr=log)
        try:
            yield worker
        finally:
            processes.kill_group(worker.pid)
            worker.wait()
            processes.kill_descendants()
            remove_tree(Path(env["TMPDIR"]))

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        self.stop = self.stop or (PREEMPTED if number == signal.SIGTERM else CANCELLED)

    def _stopped(self) -> Result | None:
        return CANCELLED if self.driver and not processes.is_alive(self.driver) else self.stop


def processes_on(gpu: Gpu) -> list[str]:
    """The pids of the processes computing on this GPU; empty if nvidia-smi fails."""
    query = ["nvidia-smi", "--query-compute-apps=gpu_uuid,pid", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    rows = (line.partition(", ") for line in listing.splitlines())
    return [pid for uuid, _, pid in rows if uuid == gpu.uuid]


def temporary_folder(cell_folder: CellFolder) -> Path:
    """The cell's TMPDIR on this node. Its name is fixed, so that another process can remove it after a kill."""
    name = files.digest(str(cell_folder.path.resolve()), socket.gethostname(), os.getuid())[:10]
    return Path(tempfile.gettempdir(), f"sweeper-{name}")


def remove_tree(folder: Path) -> None:
    """Delete a tree, even if it has folders that nobody may read or write, as an overlay and some caches leave them."""
    for parent, children, _ in os.walk(folder):
        for child in (Path(parent, name) for name in children):
            with suppress(OSError):
                if not child.is_symlink():
                    child.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


def finish(cell_folder: CellFolder, result: Result, job_output: str = "") -> None:
    """Write the cell's result, which marks it as done. `job_output` is what its job has printed outside the worker."""
    if job_output:
        with files.open_private(cell_folder.log, "ab") as file:
            file.write(job_output.encode())
    for log in (cell_folder.log, *other_logs(cell_folder)):
        logs.redact_in_place(log)
    result = result.redacted()
    result.sources = result.sources or files.read_if_there(cell_folder.sources, dict[str, str]) or {}
    if UNEXPLAINED.search(result.reason or "") and (error := logs.last_error(cell_folder.log)):
        result.reason = f"{result.reason} ({error})"
    files.write(cell_folder.result, result)
    for path in (cell_folder.outcome, cell_folder.phase, cell_folder.pid, cell_folder.sources, invitation(cell_folder)):
        path.unlink(missing_ok=True)

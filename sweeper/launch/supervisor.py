"""What each submitit job runs: start one worker on its GPUs, and make sure that the cell ends with a result.

submitit alone loses exit codes, leaves grandchildren alive and waits for ever after a segfault.
"""

import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from types import FrameType

import psutil

from sweeper.launch import locks, logs, processes
from sweeper.records import CellFolder, Folder, Result, files
from sweeper.records.results import PREEMPTED, result_of_exit

POLL_S = 0.25
STOP_SIGNALS = (signal.SIGINT, signal.SIGHUP, signal.SIGTERM)
VISIBLE_DEVICES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")  # on ROCm, the second overrides the first
CANCELLED = Result("cancelled", "the sweep was stopped")


@dataclass(frozen=True)
class Gpu:
    visible_as: str  # in VISIBLE_DEVICES
    uuid: str


@dataclass
class Supervisor:
    folder: Folder
    cell_id: str
    timeout_s: float
    gpus: Sequence[Gpu] = ()  # empty on SLURM, which assigns GPUs itself
    driver_pid: int | None = None  # a local job ends with its driver

    def __call__(self) -> None:
        self.cell_folder = self.folder.cell(self.cell_id)
        self.stop: Result | None = None
        self.driver = psutil.Process(self.driver_pid) if self.driver_pid else None
        for number in STOP_SIGNALS:
            signal.signal(number, self._on_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        signal.signal(signal.SIGUSR2, lambda *_: None)  # submitit's warning of a time limit, up to 60 s early
        processes.adopt_orphans()

        with ExitStack() as stack:
            for gpu in sorted(self.gpus, key=lambda gpu: gpu.uuid):  # in one order, or two sweeps could deadlock
                lock = stack.enter_context(locks.opened(locks.gpu_lock(gpu.uuid), mode=0o666))
                while not locks.try_lock(lock) and not self._stopped():
                    self.cell_folder.phase.write_text("waiting for another sweep to leave the GPU")
                    time.sleep(POLL_S)
            finish(self.cell_folder, self._stopped() or self._run_and_check_gpu_use())

    def _run_and_check_gpu_use(self) -> Result:
        other_pids = [pid for gpu in self.gpus for pid in processes_on(gpu)]
        start = time.monotonic()
        result = self._run(start + self.timeout_s)
        result.total_s = time.monotonic() - start
        if result.speed:
            other_pids += [pid for gpu in self.gpus for pid in processes_on(gpu) if pid != self.worker_pid]
        if other_pids and result.speed:
            result.warnings.append(
                f"another process (pid {other_pids[0]}) was on its GPU, so it may be faster than it looks. "
                "Choose a free GPU with CUDA_VISIBLE_DEVICES."
            )
        return result

    def _run(self, deadline: float) -> Result:
        self.cell_folder.phase.write_text("starting")
        env = dict.fromkeys(VISIBLE_DEVICES, ",".join(gpu.visible_as for gpu in self.gpus)) if self.gpus else {}
        with self.cell_folder.log.open("ab") as log:
            arguments = self.folder.path, self.cell_id
            worker = processes.start("sweeper.worker.main", *arguments, env=env, stdout=log, stderr=log)
        self.worker_pid = str(worker.pid)
        try:
            self.cell_folder.pid.write_text(self.worker_pid)
            while worker.poll() is None:
                if stop := self._stopped():
                    return stop
                if time.monotonic() > deadline:
                    doing = self.cell_folder.phase.read_text()
                    return Result("timeout", f"still {doing} after {self.timeout_s:g} s; raise launcher.timeout_s")
                with suppress(subprocess.TimeoutExpired):
                    worker.wait(POLL_S)
        finally:
            processes.kill_group(worker.pid)
            worker.wait()
            processes.kill_descendants()
        outcome = files.read_if_there(self.cell_folder.outcome, Result)
        return outcome or self._stopped() or result_of_exit(worker.returncode)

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


def finish(cell_folder: CellFolder, result: Result) -> None:
    """Write the cell's result, which marks it as done."""
    logs.redact_in_place(cell_folder.log)
    result = replace(result, reason=result.reason and logs.redact(result.reason))
    result.sources = result.sources or files.read_if_there(cell_folder.sources, dict[str, str]) or {}
    if result.status not in ("ok", "unsupported"):
        result.log_tail = logs.tail(cell_folder.log) or result.log_tail
    files.write(cell_folder.result, result)
    for path in (cell_folder.outcome, cell_folder.phase, cell_folder.pid, cell_folder.sources):
        path.unlink(missing_ok=True)

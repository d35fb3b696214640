"""launcher=local: a queue in front of submitit's LocalExecutor, which would start every job at once."""

import os
import signal
import sys
from collections import deque
from contextlib import suppress
from dataclasses import replace
from typing import Any

import psutil
import submitit

from sweeper.config import Launcher, LauncherKind, Machine, Workload
from sweeper.launch import logs, processes
from sweeper.launch.forkserver import ForkServer
from sweeper.launch.supervisor import CANCELLED, STOP_SIGNALS, Gpu, Supervisor, finish, remove_tree, temporary_folder
from sweeper.records import Folder, Job, PrepareRequest, Result

NO_TIMEOUT_MIN = 10**7  # the supervisor enforces the timeout, counting from when the GPU is free
HALF_SHARE = 0.45  # of a GPU's memory


class LocalLauncher:
    poll_s = 0.05

    def __init__(self, folder: Folder, settings: Launcher, gpus: list[Gpu], server: ForkServer | None = None) -> None:
        self.folder = folder
        self.fork_server = server
        self.timeout_s = settings.timeout_s
        self.gpus = gpus
        self.free = list(gpus)
        self.queue: deque[Job] = deque()
        self.running: dict[str, tuple[submitit.Job[Any], list[Gpu]]] = {}
        self.cancelled = False

    def submit(self, cell_ids: list[str]) -> None:
        self.queue.extend(self.folder.cell(cell_id).read_job() for cell_id in cell_ids)

    def poll(self) -> set[str]:
        for cell_id, (job, gpus) in list(self.running.items()):
            if job.done():
                self._ensure_result(cell_id, job)
                del self.running[cell_id]
                busy = {gpu.uuid for _, others in self.running.values() for gpu in others}
                self.free += [replace(gpu, half=None) for gpu in gpus if gpu.uuid not in busy]
            elif self.cancelled:
                _stop_supervisor(job)
        while self.queue and (self.free or not self.running):  # without GPUs, one cell at a time
            # A cell that needs more than there are gets them all, and its worker reports the shortage.
            needed = min(len(self.gpus), self.queue[0].cell.processes)
            if needed > len(self.free):
                break
            taken = self.free[:needed]
            self.free = self.free[needed:]
            first = self.queue.popleft()
            if taken and not self.free and self.queue and all(map(_needs_half_a_gpu, (first, self.queue[0]))):
                self._start(first.cell.id, [replace(taken[0], half=0)])
                self._start(self.queue.popleft().cell.id, [replace(taken[0], half=1)])
            else:
                self._start(first.cell.id, taken)
        return {job.cell.id for job in self.queue} | self.running.keys()

    def cancel(self) -> None:
        self.queue.clear()
        self.cancelled = True

    def _start(self, cell_id: str, gpus: list[Gpu]) -> None:
        server = None
        if _can_be_forked(self.folder.cell(cell_id).read_job()):
            self.fork_server = self.fork_server or ForkServer()
            server = self.fork_server.address
        # submitit names its files by pid, and pids are reused.
        executor = submitit.LocalExecutor(self.folder.private_jobs() / cell_id / os.urandom(4).hex(), max_num_timeout=0)
        executor.update_parameters(timeout_min=NO_TIMEOUT_MIN, stderr_to_stdout=True)
        # submitit's controller inherits the mask, and so does not answer Ctrl-C with a traceback of its own.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            job = executor.submit(Supervisor(self.folder, cell_id, self.timeout_s, gpus, os.getpid(), server))
            self.running[cell_id] = job, gpus
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def _ensure_result(self, cell_id: str, job: submitit.Job[Any]) -> None:
        cell_folder = self.folder.cell(cell_id)
        if not cell_folder.result.exists():
            with suppress(FileNotFoundError, ValueError):
                processes.kill_group(int(cell_folder.pid.read_text()))
                cell_folder.pid.unlink()
            remove_tree(temporary_folder(cell_folder))
            lost = Result("lost", "its job ended without a result")
            finish(cell_folder, CANCELLED if self.cancelled else lost, logs.tail(job.paths.stdout))


def visible_gpus(machine: Machine) -> list[Gpu]:
    """The GPUs that cells may use. An inherited choice is kept as it is, indices or UUIDs."""
    on_rocm = None if machine.driver else os.environ.get("HIP_VISIBLE_DEVICES")  # `driver` is NVIDIA's
    inherited = on_rocm or os.environ.get("CUDA_VISIBLE_DEVICES")
    names = inherited.split(",") if inherited else map(str, range(len(machine.gpus)))
    return [Gpu(name.strip(), uuid) for name, uuid in zip(names, machine.gpus, strict=False)]


def early_fork_server(order: PrepareRequest) -> ForkServer | None:
    """One that does its imports while the workloads are prepared, if their cells will use it."""
    runs_here = order.settings.launcher.kind is LauncherKind.local and not order.dry_run
    is_used = any(_suits_fork_server(request.workload) for request in order.requests)
    return ForkServer(order.settings.env) if runs_here and is_used else None


def _suits_fork_server(workload: Workload) -> bool:
    return sys.platform == "linux" and not (workload.own_task or workload.command or workload.optimizer._target_)


def _can_be_forked(job: Job) -> bool:
    """Whether a cell needs nothing done before torch and transformers are imported, as fla and a user's code may."""
    setup = job.cell.choice.setup
    only_starts_others = job.cell.contenders or job.cell.processes > 1
    return _suits_fork_server(job.prepared.workload) and not (
        setup.user_code or setup.kernels.fla or only_starts_others
    )


def _needs_half_a_gpu(job: Job) -> bool:
    """Whether it is a reference or a yardstick of known, modest size. Both are untimed and wait for Python."""
    prepared = job.prepared
    setup = job.cell.choice.setup
    model = prepared.model
    machine = prepared.machine
    is_plain = not {"reference", "yardstick"}.isdisjoint(job.cell.roles) and _can_be_forked(job)
    if not is_plain or machine.exclusive or not model.takes_sdpa or model.linear_attention:
        return False
    needed_gb = setup.parallel.state_gb(prepared.context(setup)) + model.fp32_activations_gb(prepared.lengths.longest)
    return needed_gb <= HALF_SHARE * (machine.memory_gb or 0)


def _stop_supervisor(job: submitit.Job[Any]) -> None:
    """Signal the supervisor, which is the one child of submitit's controller."""
    with suppress(psutil.NoSuchProcess):
        for supervisor in psutil.Process(int(job.job_id)).children():
            supervisor.send_signal(signal.SIGHUP)

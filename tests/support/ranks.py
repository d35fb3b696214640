"""Ranks that stay up for many cells, which saves each cell the start of its processes."""

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from importlib import import_module

import torch
from lab import InProcess

from sweeper.cell.measure import measure
from sweeper.launch.driver import drive
from sweeper.launch.supervisor import finish
from sweeper.loops.task.build import build
from sweeper.runtime import process

PRELOADED = [
    "sweeper.worker.main",
    "sweeper.cell.measure",
    "sweeper.loops.task.build",
    "sweeper.workloads.causal_lm",
    "sweeper.options.parallel.fsdp",
]
PRELOADED += ["transformers.models.llama.modeling_llama"]
START_S = 120


@contextmanager
def started(size, backend="gloo", hang_s=120):
    """Yields a function that calls another on every rank, and returns all their results. All share one device."""
    context = multiprocessing.get_context("spawn" if backend == "nccl" else "forkserver")  # CUDA survives no fork
    multiprocessing.set_forkserver_preload(PRELOADED)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(size)]
        joined = [pool.submit(_join, backend, folder, rank, size, hang_s) for rank, pool in enumerate(pools)]
        for pool in pools:
            for rank in pool._processes.values():
                stack.callback(rank.kill)

        def call(function, *args):
            for future in joined:
                future.result(START_S)
            return [future.result(2 * hang_s) for future in [pool.submit(function, *args) for pool in pools]]

        call.size = size
        yield call


def _join(backend, folder, rank, size, hang_s):
    for name in PRELOADED:
        import_module(name)
    # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
    os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", GLOO_SOCKET_IFNAME="lo")
    if backend == "nccl":
        torch.cuda.set_device(0)
    store, timeout = f"file://{folder}/store", timedelta(seconds=hang_s)
    torch.distributed.init_process_group(backend, store, timeout, world_size=size, rank=rank)


def sweep(lab, call, *overrides):
    """As `lab.sweep`, with the cells of several processes on these ranks."""
    lab.plan(*overrides, f"parallel.processes={call.size}")
    drive(lab.folder, lab.manifest, _OnRanks(lab.folder, lab.reuse, call))
    return lab.report()


class _OnRanks(InProcess):
    def __init__(self, folder, reuse, call):
        super().__init__(folder, reuse)
        self.call = call

    def submit(self, cell_ids):
        for cell_id in cell_ids:
            job = (place := self.folder.cell(cell_id)).read_job()
            if job.cell.processes == 1:
                super().submit([cell_id])
            else:
                finish(place, self.call(process.attempt, partial(_measure, job, self.folder))[0])


def _measure(job, folder):
    setup, steps = job.cell.choice.setup, folder.read_steps(job.prepared.id)
    setup.require_support(job.prepared.context(setup, in_cell=True, is_twin="twin" in job.cell.roles))
    return measure(job, folder, lambda cleanup: (build(job, cleanup), steps))

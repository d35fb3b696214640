"""One rank's peak memory under FSDP, on a single GPU: by default one of eight, training Qwen3-32B's shape in full.

python -m benchmarks.shard [OVERRIDES]

torch's fake process group stands for the other ranks. Every buffer has its real size, but nothing is exchanged, so
neither the losses nor the times mean anything.
"""

import sys
import tempfile
import time
from pathlib import Path

from sweeper.plan import requests
from sweeper.plan.cells import plan_study
from sweeper.plan.composer import composing
from sweeper.records import Folder, Job, PrepareRequest
from sweeper.runtime.process import before_import, quick_imports
from sweeper.worker.prepare import prepare_all

STEPS = 2
WORKLOAD = "model=qwen3-32b", "adapter=full", "data=short", "step_tokens=16384", f"timing.steps={STEPS}"
# torch's unfused AdamW would need one more copy of the shards.
SETUP = "parallel=fsdp", "parallel.processes=8", "precision=bf16", "budget=1k", "fusion=optimizer"

with composing() as composer:
    asked = requests.read([*WORKLOAD, *SETUP, *sys.argv[1:]], composer)
before_import(asked.requests[0].candidates[0].setup)
with quick_imports():
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from benchmarks import figures
    from sweeper.cell import memory
    from sweeper.loops.task.build import build

with tempfile.TemporaryDirectory() as name:
    folder = Folder(Path(name))
    (prepared,) = prepare_all(PrepareRequest(asked.requests, asked.settings, name, [], dry_run=False), folder)
    steps = folder.read_steps(prepared.id).timed
study = plan_study(asked.requests[0], prepared, asked.settings)
cell = study.find("candidate")
cell.choice.setup.require_support(prepared.context(cell.choice.setup, in_cell=True))
print(
    f"{prepared.model.parameters / 1e9:.1f}B parameters on {prepared.machine.device}: {' '.join(cell.choice.overrides)}"
)

dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=cell.processes)
began = time.monotonic()
training = build(Job(cell, prepared, ".", study.cells[0].id))
print(*(proof for proof in training.applied.proofs if proof.startswith("parallel")), sep="\n")


def report(stage: str) -> float:
    peak = memory.peak(training.applied.device)
    reserved = f", {peak.reserved_gb:.1f} GB reserved" if peak.reserved_gb else ""
    print(f"{time.monotonic() - began:5.1f} s, {stage}: peak {peak.allocated_gb:.1f} GB{reserved}", flush=True)
    return peak.allocated_gb


peaks = [report("loading")]
for number, step in enumerate(steps, 1):
    training.step(step)
    peaks.append(
        report(f"step {number}, micro-batches of {list(map(training.applied.tokens, training.split(step)))} tokens")
    )
figures.report(rate=None, peak_gb=max(peaks))

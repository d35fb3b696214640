"""Where a cell's step spends its time: by default, that of the folder's winner.

.venv/bin/python scripts/profile-cell.py DIR [CELL_ID]

Each row is an operator, with the kernels that it launched. On a GPU, a step takes longer than its kernels where the
card waits for Python, and where it lowers its clock under a load that the profiler does not keep up.
"""

import sys
from pathlib import Path

from sweeper.records import files
from sweeper.records.folder import Folder
from sweeper.records.report import Winner
from sweeper.runtime.process import before_import, enter_cwd, exit_now, quick_imports, share_caches

ROWS = 25
# CUDA's own calls and waits. The profiler credits one with the kernels of whichever operator has the same id.
NOT_OPERATORS = ("cuda", "cuLaunch", "Command Buffer Full")

folder = Folder(Path(sys.argv[1]).resolve())
job = folder.cell(sys.argv[2] if sys.argv[2:] else files.read(folder.path / "winner.yaml", Winner).cell).read_job()
enter_cwd(job.cwd)
share_caches()
before_import(job.cell.choice.setup)
with quick_imports():
    from torch.autograd import DeviceType
    from torch.profiler import ProfilerActivity, profile

    from sweeper.cell.timing import Stopwatch
    from sweeper.loops.task.build import build

stopwatch, steps = Stopwatch(build(job)), folder.read_steps(job.prepared.id).timed[:1]
_, plain_s = stopwatch.time(steps * 2)
on_gpu = stopwatch.loop.applied.device.type == "cuda"
with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]) as profiler:
    stopwatch.time(steps)

on_host = [event for event in profiler.key_averages() if event.device_type == DeviceType.CPU]
events = [event for event in on_host if not event.key.startswith(NOT_OPERATORS)]
seconds = {event: (event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1e6 for event in events}
busy_s = sum(seconds.values())
print(f"{job.cell.id}: a step takes {plain_s:.3f} s, and its kernels {busy_s:.3f} s under the profiler")
for event in sorted(events, key=seconds.get, reverse=True)[:ROWS]:
    print(f"{seconds[event] / busy_s:6.1%} {event.count:7,} calls  {event.key[:100]}")
exit_now()

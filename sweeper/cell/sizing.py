"""A sizing job: when no setup fits, measure how long an example could be under the leanest."""

import math
from typing import Any

from sweeper.cell import memory
from sweeper.cell.loop import Loop
from sweeper.errors import is_out_of_memory
from sweeper.records import Example, Folder, Job, Result
from sweeper.runtime import machine

SHORTEST = 16
GROWTH = 1.1


def measure_lengths(job: Job, folder: Folder, loop: Loop) -> Result:
    """Train on ever longer examples, one per micro-batch, until one needs more than the job's limit."""
    assert job.cell.limit_gb
    result = Result("ok", machine=machine.of_job(job))
    examples = _ascending(folder.read_steps(job.prepared.id).lengths)
    try:
        loop.step(examples[:1])  # which makes the optimizer's state
        for example in examples:
            folder.cell(job.cell.id).phase.write_text(f"trying {len(example):,} tokens")
            memory.reset_peak(loop.applied.device)
            loop.backward([examples[:1], [example]])  # the second meets gradients that are already there
            loop.clip()
            loop.update()
            peak_gb = memory.peak(loop.applied.device).allocated_gb + loop.applied.pooled_bytes / 1e9
            result.peaks_by_length[len(example)] = peak_gb
            if peak_gb > job.cell.limit_gb:
                break
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    return result


def _ascending(lengths: list[Any]) -> list[Any]:
    """Starts of the longest example, with every token labelled. A task's own examples cannot be cut."""
    longest = lengths[-1]
    if not isinstance(longest, Example):
        return list({int(math.log(len(item), GROWTH)): item for item in lengths}.values())
    sizes = [len(longest)]
    while sizes[-1] > SHORTEST:
        sizes.append(int(sizes[-1] / GROWTH))
    return [Example.all_labelled(longest.ids[:size]) for size in reversed(sizes)]

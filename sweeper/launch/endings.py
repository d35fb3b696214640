"""What became of a cell whose SLURM job ended without a result of its own."""

import re

from sweeper.records import Result

MORE_MEMORY = "raise launcher.mem_gb"
OUT_OF_MEMORY = r"oom[-_]kill|Out Of Memory|[Ee]xceeded (\w+ )?memory limit"
# Final states, the words that SLURM leaves in the log for them, and what they mean for the cell.
CAUSES = (
    (["TIMEOUT"], "DUE TO TIME LIMIT", Result("timeout", "it reached SLURM's time limit; raise launcher.time_min")),
    (["OUT_OF_MEMORY"], OUT_OF_MEMORY, Result("oom", f"SLURM ended it for lack of memory; {MORE_MEMORY}")),
    (["PREEMPTED"], "DUE TO (PREEMPTION|JOB REQUEUE)", Result("preempted", "SLURM gave its node to another job")),
    (["NODE_FAIL", "BOOT_FAIL"], "DUE TO NODE FAILURE|Node failure on", Result("lost", "its node failed")),
)


def result_of_ending(state: str | None, log_tail: str) -> Result | None:
    """The cell's result if SLURM ended its job. `state` is None once squeue has forgotten the job.

    A job that SLURM ended can also be FAILED, CANCELLED or COMPLETED, with the cause only in its log.
    """
    by_state = [result for states, _, result in CAUSES if state in states]
    by_log = [result for _, words, result in CAUSES if re.search(words, log_tail)]
    cancelled = state == "CANCELLED" if state else "CANCELLED AT" in log_tail
    return next(iter(by_state + by_log), Result("cancelled", "its SLURM job was cancelled") if cancelled else None)

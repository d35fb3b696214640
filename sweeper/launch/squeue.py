"""What became of SLURM jobs. Many clusters have no sacct, and squeue forgets a job minutes after its end."""

import subprocess
import time

from sweeper.errors import SchedulerError
from sweeper.records.results import Result

PAUSES_S = (1, 2, 5, 15, 30, 60)  # a busy controller drops requests now and then

# A final state, the words that slurmstepd leaves in the log for it, and what it means for the cell.
ENDINGS = (
    ("TIMEOUT", "DUE TO TIME LIMIT", Result("timeout", "it reached SLURM's time limit; raise launcher.time_min")),
    ("OUT_OF_MEMORY", "oom-kill", Result("oom", "SLURM ended it for lack of memory; raise launcher.mem_gb")),
    ("PREEMPTED", "DUE TO PREEMPTION", Result("preempted", "SLURM gave its node to another job")),
    ("NODE_FAIL", "DUE TO NODE FAILURE", Result("lost", "its node failed")),
    ("CANCELLED", "CANCELLED AT", Result("cancelled", "its SLURM job was cancelled")),
)
FINAL = {state for state, _, _ in ENDINGS} | {"BOOT_FAIL", "COMPLETED", "DEADLINE", "FAILED", "REVOKED"}


def states(name: str) -> dict[str, str]:
    """By job id, each task of an array apart."""
    listing = _ask("squeue", "--noheader", "--array", "--states=all", f"--name={name}", "--format=%i %T")
    return dict(line.split() for line in listing.splitlines())


def cancel(name: str, job_ids: list[str] | None = None) -> None:
    _ask("scancel", f"--name={name}", *(job_ids or ()))


def ending(state: str | None, log_tail: str) -> Result | None:
    """How SLURM ended a job, if it did."""
    for final, words, result in ENDINGS:
        if state == final if state else words in log_tail:
            return result
    return None


def _ask(*command: str) -> str:
    for pause in (*PAUSES_S, 0):
        try:
            done = subprocess.run(command, capture_output=True, text=True, start_new_session=True)
        except FileNotFoundError:
            raise SchedulerError(f"{command[0]} is not on PATH: this is not a SLURM cluster's node.") from None
        if done.returncode == 0:
            return done.stdout
        if not any(sign in done.stderr for sign in ("timed out", "Unable to contact", "temporarily")):
            break
        time.sleep(pause)
    raise SchedulerError(f"{command[0]} failed: {done.stderr.strip()}\nOnce it works, sweeper resume carries on.")

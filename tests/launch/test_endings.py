"""What a job's final state and its log say about its cell."""

import pytest

from sweeper.launch.endings import result_of_ending

CANCELLED = "*** STEP 7.0 ON n1 CANCELLED AT 2026-01-01T00:00:00"


@pytest.mark.parametrize(
    ("state", "log", "status"),
    [
        (None, f"{CANCELLED} DUE TO TIME LIMIT ***", "timeout"),
        (None, f"{CANCELLED} DUE TO PREEMPTION ***", "preempted"),
        (None, f"{CANCELLED} DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS ***", "lost"),
        (None, f"{CANCELLED} ***", "cancelled"),
        ("CANCELLED", "", "cancelled"),
        ("NODE_FAIL", f"{CANCELLED} ***", "lost"),
        ("FAILED", f"{CANCELLED} ***", None),  # by srun, after one of its tasks had ended
        ("COMPLETED", "", None),
    ],
)
def test_the_state_or_else_the_log_tells_how_a_job_ended(state, log, status):
    result = result_of_ending(state, f"slurmstepd: error: {log}")
    assert (result and result.status) == status


@pytest.mark.parametrize("state", [None, "FAILED", "CANCELLED", "COMPLETED", "OUT_OF_MEMORY"])
@pytest.mark.parametrize(
    "log",
    [
        "Detected 1 oom-kill event(s) in StepId=7.0.",
        "Detected 1 oom_kill event in StepId=7.0.",
        "n1: task 0: Out Of Memory",
        f"Exceeded job memory limit\n{CANCELLED} ***",
        "StepId=7.0 exceeded memory limit (3 > 2), being killed",
    ],
)
def test_each_wording_of_a_memory_limit_gets_the_advice(state, log):
    result = result_of_ending(state, log)
    assert (result.status, "launcher.mem_gb" in result.reason) == ("oom", True)

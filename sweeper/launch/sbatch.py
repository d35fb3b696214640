"""Validate the launcher's settings, and translate them into sbatch options."""

import math
import re
from typing import Any

from sweeper.config import DeviceKind, Launcher, LauncherKind, Settings
from sweeper.errors import BadInput
from sweeper.records import Cluster, files

GRACE_MIN = 2  # past timeout_s, so that the supervisor ends a hung cell and can say what it was doing
MEMORY_HEADROOM = 1.25
FOLLOW_UP = {"time": 30, "cpus_per_task": 1, "mem": "2G", "use_srun": False}
# The options that sweeper sets or relies on, and so refuses in launcher.sbatch.
OWNED = ("array", "dependency", "error", "job-name", "ntasks", "ntasks-per-node", "nodes", "output", "requeue", "wait")
# What a follow-up job takes from launcher.sbatch: the rest could ask for GPUs or whole nodes.
ACCOUNTING = ("comment", "export", "licenses", "reservation", "wckey")
SLURM_ONLY = ("detach", "partition", "account", "qos", "constraint", "gres", "gpus_per_node", "setup", "sbatch")


def validate(settings: Settings) -> None:
    launcher = settings.launcher
    if launcher.kind is LauncherKind.local:
        if given := next((key for key in SLURM_ONLY if getattr(launcher, key)), None):
            raise BadInput(f"launcher.{given} needs launcher=slurm.")
        return
    if launcher.gres and launcher.gpus_per_node:
        raise BadInput("Set launcher.gres or launcher.gpus_per_node, not both.")
    for key in launcher.sbatch:
        if not re.fullmatch(r"[a-z][a-z_-]*", key) or key.replace("_", "-") in OWNED:
            raise BadInput(f"launcher.sbatch cannot take {key!r}: use long option names, except {', '.join(OWNED)}.")
    # A line break would end the #SBATCH comment, and the rest would run as a command.
    for key, value in [*vars(launcher).items(), *launcher.sbatch.items()]:
        if isinstance(value, str) and not value.isprintable():
            raise BadInput(f"The launcher's {key} holds a line break or a control character: {value!r}")


def cluster(settings: Settings) -> Cluster | None:
    """Identify the compute nodes by what jobs request, since the login node's hardware may differ. None if local."""
    launcher, kind = settings.launcher, settings.device
    if launcher.kind is LauncherKind.local:
        return None
    if kind is DeviceKind.auto:
        kind = DeviceKind.cpu if launcher.gpus_per_node == 0 else DeviceKind.cuda
    nodes = launcher.partition, launcher.constraint, launcher.gres, launcher.sbatch.get("nodelist")
    return Cluster(kind, files.digest(nodes, launcher.setup))


def for_cells(settings: Settings, processes: int, host_gb: float = 0) -> dict[str, Any]:
    """sbatch options for cells. Settings are per process; a re-timing job's `host_gb` can raise the memory."""
    launcher = settings.launcher
    mem_gb = launcher.mem_gb and max(launcher.mem_gb, MEMORY_HEADROOM * host_gb)
    asked = launcher.gres or launcher.gpus_per_node is not None or any("gpus" in key for key in launcher.sbatch)
    gres = launcher.gres if asked or settings.device is DeviceKind.cpu else "gpu:1"
    if gres and processes > 1:
        gres = re.sub(
            r"\b(gpu(?::(?!\d+(?:,|$))[^:,]+)?)(?::(\d+))?", lambda m: f"{m[1]}:{max(processes, int(m[2] or 1))}", gres
        )
    return _common(launcher, launcher.sbatch) | {
        "constraint": launcher.constraint,
        "gres": gres,
        "gpus_per_node": max(processes, launcher.gpus_per_node) if launcher.gpus_per_node else None,
        "cpus_per_task": launcher.cpus * processes,
        "mem": mem_gb and f"{math.ceil(mem_gb * 1024 * processes)}M",
        "time": launcher.time_min or math.ceil(launcher.timeout_s / 60) + GRACE_MIN,
        "array_parallelism": launcher.parallelism,
    }


def for_follow_up(launcher: Launcher) -> dict[str, Any]:
    options = _common(launcher, {key: value for key, value in launcher.sbatch.items() if key in ACCOUNTING})
    return options | FOLLOW_UP | {"partition": launcher.follow_up_partition or launcher.partition}


def _common(launcher: Launcher, others: dict[str, Any]) -> dict[str, Any]:
    wanted = {key: value for key, value in others.items() if value is not None and value is not False}
    return {
        "partition": launcher.partition,
        "account": launcher.account,
        "qos": launcher.qos,
        "setup": launcher.setup,
        "ntasks_per_node": 1,
        "stderr_to_stdout": True,
        # A preempted cell is retried by the driver, a bounded number of times.
        "additional_parameters": {"no-requeue": True} | wanted,
    }

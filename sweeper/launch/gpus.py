"""The GPUs of this machine."""

import os
import subprocess
from dataclasses import dataclass

from sweeper.records.machine import Machine


@dataclass(frozen=True)
class Gpu:
    visible_as: str  # in CUDA_VISIBLE_DEVICES
    uuid: str


def visible(machine: Machine) -> list[Gpu]:
    """An inherited CUDA_VISIBLE_DEVICES is passed on entry by entry, be they indices or UUIDs."""
    inherited = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = inherited.split(",") if inherited else map(str, range(len(machine.gpus)))
    return [Gpu(name.strip(), uuid) for name, uuid in zip(names, machine.gpus, strict=False)]


def processes_on(gpu: Gpu) -> list[str]:
    """The pids that compute on it; none if nvidia-smi cannot say."""
    query = ["nvidia-smi", "--query-compute-apps=gpu_uuid,pid", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    rows = (line.partition(", ") for line in listing.splitlines())
    return [pid for uuid, _, pid in rows if uuid == gpu.uuid]

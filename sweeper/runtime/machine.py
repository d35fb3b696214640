"""Describing this machine."""

import os
import platform
import re
import subprocess
from dataclasses import replace
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from sweeper import __version__
from sweeper.config import DeviceKind, Machine
from sweeper.errors import BadInput
from sweeper.records import Job

KERNEL_LIBRARIES = ("triton", "liger-kernel", "fla-core", "torchao", "flash-attn", "bitsandbytes")
LIBRARIES = ("torch", "transformers", "peft", *KERNEL_LIBRARIES)


def of_job(job: Job) -> Machine:
    planned = job.prepared.machine
    machine = describe(planned.kind, job.cwd)
    return replace(machine, memory_gb=planned.memory_gb, capped=True) if planned.capped else machine


def describe(wanted: DeviceKind, cwd: str) -> Machine:
    import torch

    from sweeper.kernels import card

    if wanted is DeviceKind.cuda and not torch.cuda.is_available():
        raise BadInput(f"A GPU was asked for, but torch {torch.__version__} sees no GPU here. device=cpu runs without.")
    if wanted is DeviceKind.cpu or not torch.cuda.is_available():
        machine = describe_software(DeviceKind.cpu, cwd)
        machine.device, machine.memory_gb = _processor(), psutil.virtual_memory().total / 1e9
        return machine
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    machine = describe_software(DeviceKind.cuda, cwd)
    first = card.of(torch.device("cuda", 0))
    machine.device = first.name
    machine.memory_gb = first.memory_bytes / 1e9
    machine.before_ampere = first.before_ampere
    machine.gpus = [f"GPU-{each.uuid}" for each in cards]
    machine.exclusive = has_exclusive_gpu()
    machine.driver = _first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    return machine


def of_process(kind: DeviceKind, device: Any) -> Machine:
    """What a process that trains can tell at once, without starting another program."""
    from sweeper.kernels import card

    machine = Machine(kind, device_name(device), psutil.virtual_memory().total / 1e9, versions=dict(versions()))
    if kind is DeviceKind.cuda:
        machine.memory_gb = card.of(device).memory_bytes / 1e9
        machine.before_ampere = card.of(device).before_ampere
    return machine


def device_name(device: Any) -> str:
    from sweeper.kernels import card

    return card.of(device).name if device.type == "cuda" else _processor()


def describe_software(kind: DeviceKind, cwd: str) -> Machine:
    return Machine(
        kind, versions=dict(versions()), commit=_first_line("git", "-C", cwd, "rev-parse", "--short", "HEAD")
    )


@cache
def versions() -> dict[str, str]:
    found = {"sweeper": __version__, "python": platform.python_version()}
    for library in LIBRARIES:
        installed = next(iter(metadata.distributions(name=library)), None)
        if installed:
            found[library] = installed.version
    return found


def has_exclusive_gpu() -> bool:
    """Whether a GPU of this job admits only one process at a time. Asking torch would take that one place."""
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = [f"--id={gpus}"] if gpus else []
    return "Exclusive_Process" in _words("nvidia-smi", *visible, "--query-gpu=compute_mode", "--format=csv,noheader")


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    named = info.exists() and re.search(r"^model name\s*: (.+)$", info.read_text(), re.MULTILINE)
    return named[1] if named else platform.processor() or platform.machine()


def _first_line(*command: str) -> str | None:
    return next(iter(_words(*command)), None)


def _words(*command: str) -> list[str]:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=20).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []

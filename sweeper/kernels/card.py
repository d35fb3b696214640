"""What the GPU can do. With SWEEPER_CARD=t4, any NVIDIA card is treated as a T4: no bf16, no flash attention, 15 GB."""

import ctypes
import os
from dataclasses import dataclass
from functools import cache

import torch

from sweeper.errors import BadInput

VARIABLE = "SWEEPER_CARD"
T4_CAPABILITY = (7, 5)
T4_BYTES = 15 * 10**9
AMD_WITH_FP8 = ("gfx94", "gfx95", "gfx12")
VIRTUAL_MEMORY_SUPPORTED = 102  # a CUdevice_attribute


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    memory_bytes: int
    has_fp8: bool

    @property
    def before_ampere(self) -> bool:
        """Whether it lacks bf16 arithmetic and flash attention."""
        return self.capability < (8, 0)


def of(device: torch.device | None = None) -> Card:
    index = torch.cuda.current_device() if device is None or device.index is None else device.index
    return _card(index, os.environ.get(VARIABLE, ""))


def is_before_ampere(device: torch.device) -> bool:
    return device.type == "cuda" and of(device).before_ampere


def has_virtual_memory(device: torch.device) -> bool:
    """Whether the driver can map memory as expandable segments need. Some virtual GPUs cannot."""
    if torch.version.hip:
        return False
    index = torch.cuda.current_device() if device.index is None else device.index
    supported = ctypes.c_int(0)
    ctypes.CDLL("libcuda.so.1").cuDeviceGetAttribute(ctypes.byref(supported), VIRTUAL_MEMORY_SUPPORTED, index)
    return bool(supported.value)


@cache
def _card(index: int, treated_as: str) -> Card:
    facts = torch.cuda.get_device_properties(index)
    if treated_as not in ("", "t4"):
        raise BadInput(f"{VARIABLE} is {treated_as!r}, and can only be t4.")
    if treated_as:
        torch.backends.cuda.enable_flash_sdp(False)
        torch.backends.cuda.enable_cudnn_sdp(False)
        torch.cuda.set_per_process_memory_fraction(min(1.0, T4_BYTES / facts.total_memory), index)
        return Card(f"{facts.name} as a T4", T4_CAPABILITY, min(T4_BYTES, facts.total_memory), has_fp8=False)
    capability = facts.major, facts.minor  # on ROCm, the first digits of the architecture's name
    has_fp8 = facts.gcnArchName.startswith(AMD_WITH_FP8) if torch.version.hip else capability >= (8, 9)
    return Card(facts.name, capability, facts.total_memory, has_fp8)

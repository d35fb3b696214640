"""What bounds a step on a GPU: waiting for the host, memory traffic, or matmuls."""

import re
import sys
from collections.abc import Callable

from torch.autograd import DeviceType  # type: ignore[attr-defined]
from torch.profiler import ProfilerActivity, profile

from sweeper.options.base import Bound

# Kernels of cuBLAS, CUTLASS, rocBLAS and attention. An unknown one counts as memory, which makes the search try more.
MATMUL = re.compile(r"gemm|nvjet|cutlass|cijk|flash|fmha|sdpa|attention", re.IGNORECASE)


def time_shares(step: Callable[[], object], step_s: float) -> dict[Bound, float]:
    """Profile a step. `step_s` is its time without the profiler, which slows the host and not the kernels.

    Empty where the profiler sees no kernel, as under a driver that denies it access.
    """
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        step()
    events = profiler.profiler.kineto_results.events()  # `events()` takes seconds to build
    kernels = [(event.name(), event.duration_ns() / 1e9) for event in events if event.device_type() == DeviceType.CUDA]
    busy_s = sum(seconds for _, seconds in kernels)
    if not busy_s:
        return {}
    matmul_s = sum(seconds for name, seconds in kernels if MATMUL.search(name))
    whole_s = max(step_s, busy_s)
    ours = our_kernels()  # which no move could fuse any further
    unfused_s = busy_s - matmul_s - sum(seconds for name, seconds in kernels if name in ours)
    parts = {Bound.launches: whole_s - busy_s, Bound.memory: unfused_s, Bound.matmuls: matmul_s}
    return {bound: seconds / whole_s for bound, seconds in parts.items()}


def our_kernels() -> set[str]:
    """The names of our Triton kernels, as far as they are imported. A profile lists each by its function's name."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("sweeper.kernels.triton.")]
    values = (value for module in modules for value in vars(module).values())
    return {value.fn.__name__ for value in values if isinstance(value, sys.modules["triton"].KernelInterface)}

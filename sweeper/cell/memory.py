"""Peak memory, including the worst micro-batches that the data can give."""

import re
import resource
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef

from sweeper.cell.loop import Loop
from sweeper.kernels.allocator import empty_cache
from sweeper.options.checkpointing import Checkpointing, CheckpointMode
from sweeper.records import Example, Memory

PROBED_TOKENS = 256


def kept_gb_per_token(loop: Loop, example: Example) -> float | None:
    """What the layers would keep of each token if none were checkpointed. It leaves checkpointing off.

    The saved tensors are counted and dropped, so it needs no memory. None where autograd's hooks do not see them all.
    """
    applied = loop.applied
    setup = loop.applied.setup
    is_opaque = setup.runs_user_code or setup.compiled or setup.graphs.active or setup.parallel.active
    if is_opaque or setup.checkpointing.mode is not CheckpointMode.full or len(example) < 4:
        return None
    applied.apply("checkpointing", Checkpointing(CheckpointMode.none))  # with no option, a trainer's own would return

    def kept_bytes(tokens: int) -> int:
        sizes: dict[StorageWeakRef, int] = {}

        def count(tensor: torch.Tensor) -> None:
            sizes[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()

        # Up to the last layer only, since a fused loss takes its gradient at once.
        with ExitStack() as counting, applied.layers[-1].register_forward_hook(lambda *_: counting.close()):
            counting.enter_context(saved_tensors_hooks(count, lambda _: torch.empty(0)))
            applied.loss([Example.all_labelled(example.ids[:tokens])], tokens)
        return sum(sizes.values())

    half = min(len(example), PROBED_TOKENS) // 2  # in the difference between two lengths, the weights cancel
    return (kept_bytes(2 * half) - kept_bytes(half)) / half / 1e9


def reset_peak(device: torch.device) -> None:
    """Forget loading and sketching, which are no part of training."""
    if device.type == "cuda":
        empty_cache()
        torch.cuda.reset_peak_memory_stats()
    else:
        with suppress(OSError):  # only Linux can; elsewhere the peak is the whole process's
            Path("/proc/self/clear_refs").write_text("5")


def training_peak(loop: Loop, run_worst_batches: Callable[[], None]) -> Memory:
    """The peak since `reset_peak`, with the pools of CUDA graphs, whose activations torch counts only in a capture."""
    found = peak(loop.applied.device)
    found.offloaded_gb = loop.applied.host_bytes / 1e9
    if any(loop.gather(loop.applied.pooled_bytes)):
        torch.cuda.reset_peak_memory_stats()
        run_worst_batches()  # now as replays
        pooled = loop.applied.pooled_bytes
        found.allocated_gb = max(found.allocated_gb, (torch.cuda.max_memory_allocated() + pooled) / 1e9)
        found.resting_gb = (torch.cuda.memory_allocated() + pooled) / 1e9
    return found


def peak(device: torch.device) -> Memory:
    host_gb = psutil.Process().memory_info().rss / 1e9
    if device.type == "cuda":
        allocated = torch.cuda.max_memory_allocated()
        reserved = torch.cuda.max_memory_reserved()
        return Memory(allocated / 1e9, reserved / 1e9, host_gb, torch.cuda.memory_allocated() / 1e9)
    return Memory(_most_resident_bytes() / 1e9, None, host_gb)


def _most_resident_bytes() -> int:
    status = Path("/proc/self/status")
    if status.exists() and (high_water := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
        return int(high_water[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def cap(memory_gb: float) -> None:
    torch.cuda.set_per_process_memory_fraction(min(1.0, memory_gb * 1e9 / torch.cuda.mem_get_info()[1]))

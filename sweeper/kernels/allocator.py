"""torch's caching allocator on a GPU: how much it can reserve, and making it give memory back."""

import torch


def reservable_bytes(device: torch.device | None = None) -> float:
    """The most that it can hold, beside other processes and under this one's cap."""
    free, total = torch.cuda.mem_get_info(device)
    capped = torch.cuda.get_per_process_memory_fraction(device) * total
    return min(free + torch.cuda.memory_reserved(device), capped)


def is_short_of_memory() -> bool:
    """Whether it holds more unused memory than it could still get."""
    reserved = torch.cuda.memory_reserved()
    return reservable_bytes() - reserved < reserved - torch.cuda.memory_allocated()


def empty_cache() -> None:
    """Give unused memory back, once the GPU has done its queued work.

    Before torch unmaps the pool of a dropped CUDA graph, it waits only for the capture's stream, and not for replays.
    """
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

"""The ranks of torch's default process group, or the one process if there is none."""

from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def own() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def gather(value: T) -> list[T]:
    """The value from each rank. All of them must call this."""
    values: list[Any] = [value] * count()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def agreed(why: str | None) -> str | None:
    """The first reason that any rank has. Ranks that decided differently would wait for each other for ever."""
    return next(filter(None, gather(why)), None)

"""A script's data loader: what it costs, pinned batches, and workers where those are certain not to change them."""

import os
import shutil
import time
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from types import FunctionType, MethodType
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, IterableDataset, default_collate
from torch.utils.data.dataloader import _BaseDataLoaderIter, _SingleProcessDataLoaderIter

from sweeper.kernels.generators import Generators
from sweeper.libraries import package_of
from sweeper.loops.watched.pinning import Pinning
from sweeper.runtime import ranks
from sweeper.shadow.copying import same_objects

PACKAGES = {"torch", "torchvision", "datasets", "transformers", "accelerate", "pathlib"}
ATOMS = (str, bytes, int, float, type(None), torch.dtype, torch.device, range, type)
OBSERVED = 6  # batches, before a loader is judged
NOTICEABLE = 0.05  # of the loop's time
WORKERS_START_S = 2
MOST_WORKERS = 8
PREFETCHED = 2
FEW_ITEMS = 64
DEEPEST = 8


@dataclass
class _Usage:
    began: float = field(default_factory=time.perf_counter)
    batches: int = 0
    waited_s: float = 0
    batch_bytes: int = 0
    why_not: str | None = None  # it can have workers
    workers: int = 0  # that it has been given
    pinning: Pinning = field(default_factory=Pinning)

    @property
    def share(self) -> float:
        return self.waited_s / (time.perf_counter() - self.began)


class Loaders:
    """Times each batch of every `DataLoader`, until `close`."""

    def __init__(self, helps: bool, pins: bool = False) -> None:
        self.helps = helps
        self._pinning_pid = os.getpid() if pins else None  # a forked child cannot call CUDA
        self.longest = 0  # in batches, of those that say
        self._usages: WeakKeyDictionary[Any, _Usage] = WeakKeyDictionary()  # by sampler
        self._most_used = _Usage()
        own = _BaseDataLoaderIter.__next__
        self._patch = patch.object(_BaseDataLoaderIter, "__next__", lambda iterator: self._next(own, iterator))
        self._patch.start()

    def close(self) -> None:
        self._patch.stop()

    def notes(self) -> list[str]:
        usage = self._most_used
        if usage.workers:
            return [f"Its data loader was given {usage.workers} workers."]
        if usage.batches < OBSERVED or usage.share < NOTICEABLE:
            return []
        cause = f" sweeper gave it none, since {usage.why_not}." if usage.why_not else ""
        return [f"It waited {usage.share:.0%} of the time for its data loader, which more num_workers may save.{cause}"]

    def _next(self, own: Any, iterator: Any) -> Any:
        sampler = iterator._index_sampler
        if not hasattr(sampler, "__weakref__") or isinstance(sampler, _Recording):
            return own(iterator)
        usage = self._usages.setdefault(sampler, _Usage())
        if not usage.batches:
            with suppress(TypeError):
                self.longest = max(self.longest, len(sampler))
        is_observed = usage.batches < OBSERVED and iterator._num_yielded  # a sampler seeds itself in the first
        before = Generators(torch.device("cpu")) if is_observed else None
        began = time.perf_counter()
        batch = own(iterator)
        usage.waited_s += time.perf_counter() - began
        usage.batches += bool(is_observed) or usage.batches >= OBSERVED
        if before:
            usage.batch_bytes = sum(each.nbytes for each in tree_leaves(batch) if isinstance(each, Tensor))
            if before != Generators(torch.device("cpu")):
                usage.why_not = "it draws random numbers, and workers would draw others"
        if usage.batches > self._most_used.batches:
            self._most_used = usage
        if self.helps and usage.batches >= OBSERVED and not (usage.why_not or "_next_data" in vars(iterator)):
            _help(iterator, usage)
        if self._pinning_pid == os.getpid() and _makes_new_tensors(iterator) and not iterator._pin_memory:
            return usage.pinning(batch)
        return batch


def _makes_new_tensors(iterator: Any) -> bool:
    """A collator of the user's own may hand out the data set's, unless it runs in a worker."""
    has_workers = bool(iterator._num_workers) or "_next_data" in vars(iterator)
    return has_workers or iterator._collate_fn is default_collate


def _help(iterator: Any, usage: _Usage) -> None:
    """Let workers fetch the rest of this epoch, if that is safe and pays."""
    if type(iterator) is not _SingleProcessDataLoaderIter or isinstance(iterator._dataset, IterableDataset):
        return
    left_s = (len(iterator) - iterator._num_yielded) * usage.waited_s / usage.batches
    workers = min(MOST_WORKERS, len(os.sched_getaffinity(0)) // ranks.count() - 1)
    if workers < 1 or not (usage.workers or (usage.share > NOTICEABLE and left_s > WORKERS_START_S)):
        return
    sources = _Sources()
    try:
        sources.add([iterator._dataset, iterator._collate_fn, iterator._index_sampler])
        if (
            not iterator._auto_collation
            or shutil.disk_usage("/dev/shm").free < 4 * workers * PREFETCHED * usage.batch_bytes
        ):
            raise _Unproven("it forms its batches itself, or /dev/shm is too small for them")
    except _Unproven as why:
        usage.why_not = str(why)
        return
    usage.workers = workers
    iterator._next_data = partial(next, _fetched_ahead(iterator, workers, sources))  # type: ignore[method-assign]


def _fetched_ahead(iterator: Any, workers: int, sources: "_Sources") -> Iterator[Any]:
    """Workers have a copy of the data. If the script changes its own, it fetches the remaining batches itself."""
    indices = _Recording(iterator._sampler_iter)
    fetcher = iterator._dataset_fetcher
    settings = {"num_workers": workers, "prefetch_factor": PREFETCHED, "multiprocessing_context": "fork"}
    settings["generator"] = torch.Generator()
    with warnings.catch_warnings(action="ignore"):  # of forking with threads, and of many workers
        ahead = iter(DataLoader(iterator._dataset, batch_sampler=indices, collate_fn=iterator._collate_fn, **settings))  # type: ignore[arg-type]
    return _batches(ahead, indices, fetcher, sources)


def _batches(ahead: Iterator[Any], indices: "_Recording", fetcher: Any, sources: "_Sources") -> Iterator[Any]:
    while indices.issued and sources.are_unchanged():
        batch = next(ahead)
        indices.issued.popleft()
        yield batch
    del ahead
    yield from map(fetcher.fetch, chain(indices.issued, indices.source))


class _Recording:
    """The indices of the batches to come, and those that have gone to the workers."""

    def __init__(self, source: Iterator[Any]) -> None:
        self.source = source
        self.issued: deque[Any] = deque()

    def __iter__(self) -> Iterator[Any]:
        for indices in self.source:
            self.issued.append(indices)
            yield indices


class _Unproven(Exception):
    pass


class _Sources:
    """All that a batch is made from. Each part is a library's, and of a kind whose change can be seen at once."""

    def __init__(self) -> None:
        self._tensors: list[tuple[Tensor, int]] = []
        self._holders: list[tuple[Any, list[Any]]] = []  # each a list or a view of a dict's values, and what it held
        self._seen: set[int] = set()

    def are_unchanged(self) -> bool:
        same_versions = all(tensor._version == version for tensor, version in self._tensors)
        return same_versions and all(same_objects(list(holder), held) for holder, held in self._holders)

    def add(self, value: Any, depth: int = 0) -> None:
        if isinstance(value, ATOMS) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor) and value.is_cpu:
            self._tensors.append((value, value._version))
        elif type(value) in (list, tuple, dict):
            self._add_items(value.values() if isinstance(value, dict) else value, depth)
        elif isinstance(value, partial):
            self.add([value.func, *value.args, value.keywords], depth)
        elif (
            package_of(value) not in PACKAGES
            or isinstance(value, np.ndarray | Tensor | torch.Generator)
            or depth > DEEPEST
        ):
            name = getattr(value, "__qualname__", type(value).__name__)
            raise _Unproven(f"`{name}` may hold state that the script changes, or that fetching does")
        elif isinstance(value, MethodType):
            self.add(value.__self__, depth)
        elif package_of(value) == "datasets":  # its table cannot be changed
            self._holders.append((vars(value).values(), list(vars(value).values())))
            self.add(getattr(value, "_format_kwargs", None), depth + 1)
        elif hasattr(value, "padding_side"):  # a tokenizer
            self._holders.append((vars(value).values(), list(vars(value).values())))
        elif not isinstance(value, FunctionType):
            self.add(getattr(value, "__dict__", None), depth + 1)

    def _add_items(self, items: Any, depth: int) -> None:
        self._holders.append((items, list(items)))
        for item in items:
            is_fixed = isinstance(item, ATOMS) or (
                type(item) is tuple and all(isinstance(each, ATOMS) for each in item)
            )
            if not is_fixed and len(items) > FEW_ITEMS:
                raise _Unproven("the script may change the rows of its data")
            if not is_fixed:
                self.add(item, depth)

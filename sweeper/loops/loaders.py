"""A script's data loader: what it costs, pinned batches, and workers where those are certain not to change them."""

import os
import shutil
import time
import warnings
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice, repeat
from threading import current_thread, main_thread
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, IterableDataset, default_collate
from torch.utils.data.dataloader import (
    _BaseDataLoaderIter,
    _MultiProcessingDataLoaderIter,
    _SingleProcessDataLoaderIter,
)

from sweeper.kernels.generators import Generators
from sweeper.loops.batch_sources import Sources, Unproven
from sweeper.loops.pinning import Pinning
from sweeper.loops.receiving import Receiver
from sweeper.runtime import ranks

OBSERVED = 6  # batches, before a loader is judged
NOTICEABLE = 0.05  # of the loop's time
WORKERS_START_S = 2
HANDOVER_S = 0.002  # that it takes to get a batch from a worker
MOST_WORKERS = 8
PREFETCHED = 2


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

    @property
    def gain_s(self) -> float:
        """The most that workers could save on a batch."""
        return self.waited_s / self.batches - HANDOVER_S

    @property
    def is_slow(self) -> bool:
        return self.batches >= OBSERVED and self.share > NOTICEABLE and self.gain_s > 0


class Loaders:
    """Times each batch of every `DataLoader`, until `close`."""

    def __init__(self, helps: bool, pins: bool = False) -> None:
        self.helps = helps
        self._pinning_pid = os.getpid() if pins else None  # a forked child cannot call CUDA
        self.longest = 0  # in batches, of those that say
        self._usages: weakref.WeakKeyDictionary[Any, _Usage] = weakref.WeakKeyDictionary()  # by sampler
        self._most_used = _Usage()
        own = _BaseDataLoaderIter.__next__
        self._patch = patch.object(_BaseDataLoaderIter, "__next__", lambda iterator: self._next(own, iterator))
        self._patch.start()

    def close(self) -> None:
        self._patch.stop()
        for usage in self._usages.values():
            usage.pinning.end()

    def notes(self) -> list[str]:
        usage = self._most_used
        if usage.workers:
            return [f"Its data loader was given {usage.workers} workers."]
        if not usage.is_slow:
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
            return _pinned(batch, iterator, usage.pinning)
        return batch


def _pinned(batch: Any, iterator: Any, pinning: Pinning) -> Any:
    """Pin this batch, and from now on receive the next ones ahead.

    Only the main thread's loaders get that: once it has ended, Python's thread pools take no more work.
    """
    can_receive = type(iterator) is _MultiProcessingDataLoaderIter and current_thread() is main_thread()
    if can_receive and pinning.is_trusted and not isinstance(iterator._data_queue, Receiver):
        iterator._data_queue = Receiver(iterator._data_queue, pinning)
    return pinning(batch)


def _makes_new_tensors(iterator: Any) -> bool:
    """A collator of the user's own may hand out the data set's, unless it runs in a worker."""
    has_workers = bool(iterator._num_workers) or "_next_data" in vars(iterator)
    return has_workers or iterator._collate_fn is default_collate


def _help(iterator: Any, usage: _Usage) -> None:
    """Let workers fetch the rest of this epoch, if that is safe and pays."""
    if type(iterator) is not _SingleProcessDataLoaderIter or isinstance(iterator._dataset, IterableDataset):
        return
    workers = min(MOST_WORKERS, len(os.sched_getaffinity(0)) // ranks.count() - 1)
    if workers < 1 or not (usage.workers or usage.is_slow):
        return
    sources = Sources()
    try:
        sources.add([iterator._dataset, iterator._collate_fn, iterator._index_sampler])
        if not iterator._auto_collation:
            raise Unproven("it forms its batches itself")
        if shutil.disk_usage("/dev/shm").free < 4 * workers * PREFETCHED * usage.batch_bytes:
            raise Unproven("/dev/shm is too small for its batches")
    except Unproven as why:
        usage.why_not = str(why)
        return
    left = len(iterator) - iterator._num_yielded  # only now, since a sampler of the script's own may have no length
    pays = usage.workers or left * usage.gain_s > WORKERS_START_S
    if pays and left > 1:
        usage.workers = workers
        _fetch_ahead(iterator, left - 1, workers, sources)


def _fetch_ahead(iterator: Any, count: int, workers: int, sources: Sources) -> None:
    """Let workers fetch `count` batches. The epoch's last must not be among them: a sampler may draw as it ends.

    Workers have a copy of the data. If the script changes its own, it fetches the remaining batches itself.
    """
    indices = _Recording(islice(iterator._sampler_iter, count))
    iterator._sampler_iter = chain(indices.issued, iterator._sampler_iter)
    with warnings.catch_warnings(action="ignore"):  # of forking with threads, and of many workers
        loader: DataLoader[Any] = DataLoader(
            iterator._dataset,
            batch_sampler=indices,
            collate_fn=iterator._collate_fn,
            pin_memory=iterator._pin_memory,
            num_workers=workers,
            prefetch_factor=PREFETCHED,
            multiprocessing_context="fork",
            generator=torch.Generator(),
        )
        from_workers = _while_unchanged(iter(loader), indices, sources)
    own = weakref.proxy(iterator)  # so that a loop that ends early ends its workers at once
    by_itself = map(type(iterator)._next_data, repeat(own))
    iterator._next_data = partial(next, chain(from_workers, by_itself))


def _while_unchanged(ahead: Iterator[Any], indices: "_Recording", sources: Sources) -> Iterator[Any]:
    while indices.issued and sources.are_unchanged():
        indices.issued.popleft()
        yield next(ahead)


class _Recording:
    """The indices of the batches to come, and those that have gone to the workers."""

    def __init__(self, source: Iterator[Any]) -> None:
        self.source = source
        self.issued: deque[Any] = deque()

    def __iter__(self) -> Iterator[Any]:
        for indices in self.source:
            self.issued.append(indices)
            yield indices

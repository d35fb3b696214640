"""A cell, inside the user's command: the trainer prepares itself as usual, and its first epoch is ours.

From then on the process answers its worker's requests until it is killed, so nothing after `train()` runs.
A loop that the script owns takes the cell's steps itself, and is stopped after the last of them.
"""

import fcntl
import gc
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import msgspec

from sweeper import versions
from sweeper.errors import BadInput, Unsupported
from sweeper.hook import CellRun
from sweeper.loops.script.real_run import prepare_process
from sweeper.loops.trainer.refusals import refuse_deepspeed
from sweeper.records import Folder, Result, Steps
from sweeper.records.script import NEEDS_ALL_RANKS, Turn
from sweeper.runtime import process
from sweeper.runtime.sources import imported_sources

if TYPE_CHECKING:
    from sweeper.loops.script.started import Started
    from sweeper.loops.watched.cell import WatchedCell
    from sweeper.loops.watched.discovery import Sighting

Serve = Callable[["Started"], NoReturn]


class _Measured(BaseException):
    """Carries a cell's result out of `train()`, past any handler of errors."""


class CellTakeover:
    def __init__(self, order: CellRun) -> None:
        self.order = order
        self.folder = Folder(Path(order.folder))
        self.job = self.folder.cell(order.cell_id).read_job()
        self.steps = self.folder.read_steps(self.job.prepared.id) if self.job.prepared.script else None
        self.columns = self.steps.columns if self.steps else {}
        self.rank = int(os.environ.get("LOCAL_RANK", 0))
        self._uses_liger = False  # the script asks its trainer for it, which patches the process
        self._seen: set[int] = set()  # the indices of the batches that this process has run

    @property
    def is_survey(self) -> bool:
        return "survey" in self.job.cell.roles

    def after_torch(self) -> None:
        from sweeper.loops.watched.holding import Holding
        from sweeper.loops.watched.watcher import Watcher

        self._guarded(versions.require_supported)
        self.holding = Holding()  # its hooks come before the watcher's
        self.watcher = Watcher(self._begin_own_loop)
        if self.job.goes_on:
            process.share_caches()
        else:
            self._guarded(self._prepare_process)

    def before_arguments(self, args: Any) -> None:
        self._guarded(refuse_deepspeed, args)

    def before_init(self, trainer: Any, args: Any) -> None:
        from sweeper.loops.script import precomputed, setups, silence

        silence.silence(trainer, args, self.order.scratch)
        precomputed.share(trainer, self.columns, recording=not self.steps)
        self._uses_liger = args.use_liger_kernel
        self._guarded(setups.before_init, trainer, args, self.job)

    def train(self, trainer: Any, own_train: Callable[..., Any], /, *_: Any, **keywords: Any) -> NoReturn:
        """A cell starts where a fresh run would, so it resumes no checkpoint."""
        self.holding.close()
        self.watcher.close()
        ready_s = time.time() - self.order.start_time
        start = partial(self._start, trainer, partial(own_train, trial=keywords.get("trial")), ready_s)
        self._give_up(
            _attempt(partial(self._go_on, trainer, start) if self.job.goes_on else partial(start, self._serve))
        )

    def _begin_own_loop(self, sighting: "Sighting") -> "WatchedCell":
        from sweeper.loops.watched.cell import WatchedCell

        self._own_loop = WatchedCell(
            self.job, self.folder, self.steps, self.watcher, self.holding, self._guarded, self.order.start_time
        )
        self._own_loop.begin(sighting)
        return self._own_loop

    def _start(self, trainer: Any, train: Callable[[], Any], ready_s: float, serve: Serve) -> NoReturn:
        """Let the trainer prepare itself under the cell's setup, and call `serve` in place of its first epoch."""
        from sweeper.loops.script import epochs, setups
        from sweeper.loops.script.started import Started
        from sweeper.loops.trainer.refusals import refuse_layout
        from sweeper.loops.trainer.steps import shards

        refuse_layout(trainer)
        census = Path(self.order.census or "")
        if shards(trainer) and census.is_file() and int(census.read_text()) > self.order.ranks:
            raise Unsupported(NEEDS_ALL_RANKS)
        weights = setups.checksum_of(trainer)
        began = time.time()

        def first_epoch(epoch: epochs.Epoch) -> NoReturn:
            setups.after_preparing(trainer, self.job, placement)
            waited_s = ready_s + time.time() - began
            serve(Started(self.job, self.folder, trainer, epoch, placement, weights, waited_s, self._seen))

        with setups.placed(trainer, self.job) as placement, epochs.taken_over(trainer, first_epoch):
            train()
        raise Unsupported("its trainer ran no epoch")

    def _serve(self, started: "Started") -> NoReturn:
        from sweeper.cell.timing import RetimedCell

        @cache
        def retimed(offload: bool) -> RetimedCell:
            steps = started.fetch_steps()
            return RetimedCell(partial(started.cell_loop, steps), steps.timed, offload)

        for turn in self._requests(Turn):
            if turn:
                steps = range(turn.start, turn.stop)
                self._reply(_attempt(lambda: retimed(turn.offload).take_turn(steps)))  # noqa: B023
            else:
                self._reply(_attempt(partial(self._measure, started)))
        process.exit_now()  # the worker has died

    def _go_on(self, trainer: Any, start: Callable[[Serve], NoReturn]) -> NoReturn:
        """Each cell is a `train()` of its own, after which the trainer is put back as it was."""
        from sweeper.loops.script import restoring

        def serve(started: "Started") -> NoReturn:
            raise _Measured(_attempt(partial(self._measure, started)))

        def measure() -> Result:
            try:
                self._prepare_process()
                start(serve)
            except _Measured as measured:
                return measured.args[0]

        snapshot = restoring.Snapshot(trainer) if restoring.is_possible(trainer) and not self._uses_liger else None
        gc.freeze()  # or each collection between cells would walk a million objects of the imports
        for cell_id in self._requests(str):
            self.job = self.folder.cell(cell_id).read_job() if cell_id else self.job
            with snapshot.restoring() if snapshot else nullcontext():
                result = _attempt(measure)
            if snapshot and self.job.leaves_process_usable(result.status):
                result.goes_on = snapshot.is_as_before()
            self._reply(result)
        process.exit_now()

    def _measure(self, started: "Started") -> Result:
        from sweeper.cell.measure import measure
        from sweeper.loops.script import survey

        def start(_: object) -> tuple[Any, Steps]:
            steps = started.fetch_steps()
            return started.cell_loop(steps), steps

        if self.is_survey:
            return survey.repeat(started) if self.steps else survey.survey(started, self.columns)
        return measure(self.job, self.folder, start)

    def _prepare_process(self) -> None:
        cell = self.job.cell
        if not (self.is_survey or (cell.choice.is_script and cell.timing)):  # those run as written
            prepare_process(cell.choice.setup)

    def _requests(self, kind: Any) -> Iterator[Any]:
        """Yield the worker's requests. None asks for the cell that the command was started for."""
        with self.order.requests(self.rank).open("rb") as requests:
            for line in requests:
                yield msgspec.json.decode(line, type=kind | None)

    def _guarded(self, work: Callable[..., Result | None], *args: Any) -> None:
        """Run our code in the middle of the script's, which must not get to see an error of ours, or a result."""
        result = _attempt(partial(work, *args))
        if result:
            self._give_up(result)

    def _give_up(self, result: Result) -> NoReturn:
        self._reply(result)
        while True:  # exiting would let a shell script go on to its next line
            signal.pause()

    def _reply(self, result: Result) -> None:
        if self.rank and result.status == "ok":
            return
        result.sources = {} if result.total_s else imported_sources(self.job)  # a turn of re-timing needs none
        sys.stdout.flush()
        sys.stderr.flush()
        with self.order.marker.open() as lock:  # ranks may fail together
            fcntl.flock(lock, fcntl.LOCK_EX)
            self.order.replies.write_bytes(msgspec.json.encode(result.redacted()) + b"\n")


def _attempt(work: Callable[[], Any]) -> Result:
    """Run `work` as any cell does, except that a run's refusals also concern one setup only."""

    def run() -> Result:
        try:
            return work()
        except BadInput as error:
            raise Unsupported(str(error)) from error

    return process.attempt(run)


def takeover(order: CellRun) -> CellTakeover:
    return CellTakeover(order)

"""`sweeper run` in a loop that the script owns: it trains under the winner, or tunes itself."""

import atexit
import sys
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from sweeper.errors import BadInput, summary
from sweeper.loops.describing import Outline
from sweeper.loops.loaders import Loaders
from sweeper.loops.running import Running
from sweeper.loops.sizes import Sizes
from sweeper.loops.tuner import Tuner, open_winner
from sweeper.loops.watched import horizon, models
from sweeper.loops.watched.discovery import Sighting
from sweeper.loops.watched.models import Model
from sweeper.loops.watched.steps import WatchedSteps
from sweeper.loops.watched.watcher import BackwardRequest, Watcher
from sweeper.records import Winner
from sweeper.records.trainings import Training, Tuning
from sweeper.runtime import ranks
from sweeper.shadow.check import attempt
from sweeper.shadow.room import Room
from sweeper.shadow.shadow import Terms

STEPS_AS_WRITTEN = 2  # in which the loop is found

_SEARCHING: set["WatchedRun"] = set()  # which must outlive their models, to say what they have found


def begin(
    watcher: Watcher, sighting: Sighting, plan: Winner | Tuning, strict: bool, note: Callable[[Training], None]
) -> "WatchedRun | None":
    """Start a run on the loop that was found. Returns None, and says why, if the script must run as it is written."""
    started: list[WatchedRun] = []

    def start() -> str | None:
        found = models.all_models(sighting)
        why = models.why_as_written(sighting, found)
        if not why:
            started.append(WatchedRun(watcher, sighting, models.worth_a_shadow(found), plan, strict, note))
        return why

    why = attempt(start)
    if why and strict:
        raise BadInput(f"The script cannot be sped up: {why}.")
    if why:
        note(Training(models.NAME, obstacle=why))
        if not ranks.own():
            print(f"sweeper: the script runs as it is written, since {why}.", file=sys.stderr)
    return started[0] if started else None


class WatchedRun(Running):
    def __init__(
        self,
        watcher: Watcher,
        sighting: Sighting,
        found: list[Model],
        plan: Winner | Tuning,
        strict: bool,
        note: Callable[[Training], None],
    ) -> None:
        self.outline: Outline = models.outline_of(sighting, found)
        winner = open_winner(plan) if isinstance(plan, Tuning) else plan
        super().__init__(self.outline.name, winner, self.outline.device, strict, note)
        self.training.steps = STEPS_AS_WRITTEN
        self._watcher = watcher
        self._edge = sighting.optimizers[0]
        self._last_step = self.outline.steps  # 0 if it is unknown
        self._next_look = 0  # the step at which a settled search looks for neighbours again
        self._evaluated_before = False  # in the last step of the search
        batches = models.first_batches(sighting, found[0])
        if isinstance(plan, Tuning):
            self.tuner = Tuner(plan, self.outline, batches, is_deterministic=False)
            self.tuner.job.script_steps_s.append(sighting.seconds)
        setup = self._setup_for(self.outline.model, self.outline.autocast)
        terms = Terms(setup, self.applied.say, winner.check, winner.asks_for_precision)
        self.steps = WatchedSteps(found, terms, self._own_work, recovers=True, limit_gb=winner.memory_limit_gb)
        self._loaders = Loaders(helps=True, pins=self.outline.device.type == "cuda")
        self._fit(batches)
        if self.tuner:
            _SEARCHING.add(self)
            self._start_step(self.tuner)
        self._last_note = weakref.finalize(self, _note_at_the_end, note, self.training, self._loaders)
        self._last_note.atexit = False
        atexit.register(self._last_note)  # after `close`, if the run is still alive
        atexit.register(partial(_close, weakref.ref(self)))

    def before_update(self, optimizer: Any) -> None:
        if not self.steps.is_idle:
            self.steps.before_update(optimizer)

    def after_update(self, optimizer: Any) -> None:
        self.steps.after_update()
        if optimizer is not self._edge:
            return
        self.training.steps += 1
        if self.steps.is_idle and self.training.steps != self._next_look:
            return
        self.steps.is_idle = False
        try:
            self._between_steps()
        except Exception as error:
            if isinstance(error, BadInput) or ranks.count() > 1:  # the other ranks would wait for this one
                raise
            self.steps.stop(f"sweeper has failed with {summary(error)}")
        if self.steps.shadow.stopped and ranks.count() == 1:
            self._give_up(self.steps.shadow.stopped)

    def backward(self, request: BackwardRequest) -> Any:
        if self.steps.is_idle:
            return request.take()
        work = partial(self.steps.backward, request)
        return self.tuner.meter.backward(work) if self.tuner and self.tuner.is_searching else work()

    def close(self) -> None:
        if self._last_note.alive:
            self.conclude(self.steps)
            if self._next_look and self.training.tuned:  # it has settled once, and may have been looking again
                self.training.tuned.settled = True
            self._last_note()
            self.steps.close()
            _SEARCHING.discard(self)

    def _own_work(self) -> AbstractContextManager[None]:
        """The block of our own passes.

        Through this method the models hold their run, which so lives as long as they do.
        """
        return self._watcher.suspended()

    def _between_steps(self) -> None:
        batches, has_evaluated = self.steps.end_step()
        tuner = self.tuner
        if self.steps.is_on:
            self.report(self.steps)
        if tuner and tuner.is_searching:
            self._end_timed_step(tuner, batches, has_evaluated)
        elif tuner and self.training.steps == self._next_look:
            tuner.search.reopen()
        if tuner and tuner.is_searching:
            self._start_step(tuner)
        elif ranks.count() == 1:  # ranks may have unequal numbers of steps
            self._fit(batches)
        if self.training.steps == self._last_step and not self.steps.shadow.in_place and self.steps.extra_bytes:
            self.steps.release()  # the script may go on to load another model, as to sample from it

    def _give_up(self, why: str) -> None:
        """End the search, and note that the rest runs as it is written."""
        self.tuner = self._fitting = None
        self.steps.is_on = False
        self.training.applied = []
        self.training.stopped = why
        _SEARCHING.discard(self)

    @staticmethod
    def _times_script(tuner: Tuner) -> bool:
        """Whether one more step runs as written. Many scripts sample or save after their first, which slows the second.

        A model of text has another estimate of its gain.
        """
        return len(tuner.job.script_steps_s) == 1 and not tuner.job.is_of_text

    def _start_step(self, tuner: Tuner) -> None:
        if tuner.choice and not self._times_script(tuner):
            tuner.take_setup(self.steps)
        else:
            self.steps.is_on = False
        tuner.start_step(self.steps)

    def _end_timed_step(self, tuner: Tuner, batches: list[Any], has_evaluated: bool) -> None:
        taken = self.training.steps
        tuner.count(batches)
        if not self._last_step and taken == STEPS_AS_WRITTEN + 1:
            self._last_step = horizon.guessed_steps(len(batches), self._loaders.longest)
        if self._times_script(tuner):
            tuner.job.script_steps_s.append(tuner.meter.stop())
            return
        is_pause = has_evaluated and not self._evaluated_before  # reinforcement learning does so in every step
        self._evaluated_before = has_evaluated
        tuner.end_step(self.steps, horizon.steps_left(self._last_step, taken), is_pause or not batches)
        if not tuner.is_searching:
            self.steps.is_on = bool(tuner.choice)
            if not tuner.choice:
                self.steps.rest()
            self._next_look = self._last_step + 1 if self._last_step >= taken else 2 * taken
            self.conclude(self.steps)
            tuner.announce(self.training)
            _SEARCHING.discard(self)

    def _fit(self, batches: list[Any]) -> None:
        """Fit the setup to batches of this size, which the next step's are taken to have."""
        shadow = self.steps.shadow
        if not (self._fitting and batches and self.steps.is_on) or shadow.stopped or not Sizes.of(batches).batch:
            return
        room = partial(Room.beside, shadow.model, self.outline.optimizer, False, self.winner.memory_limit_gb)
        fitted = self._fitting.setup_for(Sizes.of(batches), shadow.setup, False, room)
        if fitted != shadow.setup:
            self.steps.switch(fitted)


def _close(run: Callable[[], WatchedRun | None]) -> None:
    alive = run()
    if alive:
        alive.close()


def _note_at_the_end(note: Callable[[Training], None], training: Training, loaders: Loaders) -> None:
    loaders.close()
    training.notes = loaders.notes()
    note(training)

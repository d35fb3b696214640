"""A search inside a real run, in any kind of loop: it times the steps, and switches the setup between them."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, Protocol

import torch
from tqdm import tqdm

from sweeper.judge.precisions import LOWER, lower_than
from sweeper.loops import describing, remembered
from sweeper.loops.describing import Outline
from sweeper.loops.metering import Meter
from sweeper.loops.sizes import Sizes, prefix_gain, row_lengths, rows_of
from sweeper.options.compile import graph_count
from sweeper.options.precision import Dtype
from sweeper.options.setup import Setup
from sweeper.records import Choice, Winner
from sweeper.records.trainings import Training, Trial, Tuned, Tuning
from sweeper.runtime import ranks
from sweeper.search import prediction
from sweeper.search.job import JobFacts, matmul_rate
from sweeper.search.search import Neighbour, Search, Step
from sweeper.shadow.shadow import Shadow


class Stepping(Protocol):
    """What takes a loop's steps under a setup."""

    shadow: Shadow  # of the main model
    shadows: list[Shadow]
    cause: str | None  # why steps are not rebatched

    @property
    def left_out(self) -> dict[str, str]: ...

    @property
    def failed(self) -> dict[str, str]: ...

    @property
    def has_used_shadow(self) -> bool: ...

    @property
    def awaits_check(self) -> bool: ...

    def switch(self, setup: Setup, on_trial: bool = False) -> None: ...

    def pause(self) -> None: ...

    def release(self) -> None: ...


def open_winner(tuning: Tuning) -> Winner:
    """What must be known before the first step: the user's choices, and the optimizer."""
    choice = tuning.choice if "fusion" in tuning.pinned else tuning.choice.with_named("fusion=optimizer")
    winner = Winner.unmeasured(choice, tuning.check, tuning.select.memory_gb)
    winner.left_out = {"budget": "the search sizes the checkpointing for the loop's own batches too"}
    return winner


def sizes_of(batches: list[Any]) -> list[int]:
    """The length of each example. Without token ids, each counts as one."""
    lengths = [length for batch in batches for length in row_lengths(batch)]
    return lengths or [1] * sum(map(rows_of, batches))


class Tuner:
    def __init__(self, tuning: Tuning, outline: Outline, first_batches: list[Any], is_deterministic: bool) -> None:
        self.tuning = tuning
        self.outline = outline
        self.meter = Meter(outline.device)
        self.is_deterministic = is_deterministic or torch.are_deterministic_algorithms_enabled()
        self.job: JobFacts = describing.facts_for_search(
            outline, tuning.choice.setup, tuning.pinned, tuning.select.memory_gb
        )
        self._identity = describing.identity(outline, (tuning, self.is_deterministic))
        self.rollouts_s: list[float] = []  # of each step, if its batches are generated; the first's as written
        self._graphs_before = 0
        self._is_main = not ranks.own()  # the script may end its process group before the search concludes
        self._said: str | None = None
        self.count(first_batches)
        tuned = remembered.recall(self._identity)
        tuned = tuned or Tuned([Trial(describing.likely_winner(outline, self.job, tuning.choice))])
        self.search = Search(tuned, self._neighbours, tuning.select.min_gain)

    @property
    def is_searching(self) -> bool:
        return not self.search.tuned.settled

    @property
    def choice(self) -> Choice | None:
        """The setup that takes the next step. None: the script as it is written."""
        return self.search.trial.choice

    def first_winner(self, winner: Winner) -> Winner:
        choice = self.search.leader.choice or self.tuning.choice.with_named("budget=8k")
        return replace(winner, setup=choice.setup, overrides=choice.overrides)

    def count(self, batches: list[Any]) -> None:
        """Add a step's sizes to what is known of the job. The largest rank's count, since the others wait for it."""
        job = self.job
        lengths, sizes = max(ranks.gather((sizes_of(batches), Sizes.of(batches))), key=lambda each: sum(each[0]))
        job.prefix_gains.append(min(ranks.gather(prefix_gain(batches, job.fills_budget))))
        job.lengths += lengths
        job.step_tokens.append(max(1, sum(lengths)))
        job.padded_tokens.append(max(sizes.step, job.step_tokens[-1]))
        job.largest_batch = max(job.largest_batch, sizes.batch)
        job.unsplittable = max(job.unsplittable, sizes.unsplittable(job.room.rebatches))

    def start_step(self, steps: Stepping | None) -> None:
        self.meter.start()
        self._graphs_before = graphs_of(steps)

    def take_setup(self, steps: Stepping) -> None:
        """Call before a step under `choice`."""
        assert self.choice
        if self.search.is_comparing_setups:
            steps.switch(self.choice.setup, on_trial=True)
        else:
            _stay_with(steps, self.choice.setup)

    def end_step(self, steps: Stepping, steps_left: int, was_interrupted: bool = False) -> None:
        """Record the step that has been counted last, and choose the setup of the next."""
        search = self.search
        seconds = self.meter.stop()
        made_graphs = graphs_of(steps) != self._graphs_before
        pooled = steps.shadow.live.applied.pooled_bytes if self.choice and steps.shadow.live else 0
        peak = self.meter.peak_bytes(pooled, made_graphs)
        own = seconds, peak, was_interrupted or made_graphs, self._departure(steps)
        everyone, peaks, unusual, departures = zip(*ranks.gather(own), strict=True)
        departure = next(filter(None, departures), None)
        has_stepped_down = departure and search.trial is search.leader and steps.has_used_shadow
        has_stepped_down = all(ranks.gather(has_stepped_down))
        if not has_stepped_down:
            search.trial.failure = search.trial.failure or departure
        search.trial.failure = ranks.agreed(search.trial.failure)
        search.record(Step(self.job.step_tokens[-1], max(everyone), max(peaks) / 1e9, any(unusual)), steps_left)
        if has_stepped_down:  # memory is too short for trials
            search.settle()
        if not self.choice:
            steps.pause()
        if search.tuned.settled:
            self._take_leader(steps)

    def conclude(
        self, steps: Stepping, training: Training, applied: Callable[[Choice, dict[str, str]], list[str]]
    ) -> None:
        """Bring the note of this training up to date, and keep the findings for the job's next run."""
        search = self.search
        tuned = self.search.tuned
        leader = self.search.leader
        if leader.choice and search.previous is leader:
            leader.choice = leader.choice.as_setup(steps.shadow.setup)
            leader.left_out = steps.left_out  # which may have grown since the search
        step_s = search.time_of(leader).seconds
        script = next((trial for trial in tuned.trials if not trial.choice and trial.seconds), None)
        tuned.is_measured = bool(script and leader.seconds)
        if script:
            tuned.gain = search.time_of(script).seconds / step_s
        elif self.job.script_steps_s and not self.job.is_of_text:  # its steps are alike
            tuned.gain = min(self.job.script_steps_s) / step_s
        else:
            tuned.gain = prediction.estimated_gain(self.job, leader, step_s)
        if len(self.rollouts_s) > 1:
            tuned.gain = self._with_rollouts(tuned.gain, step_s)
            tuned.is_measured = False
        asked = self.tuning.choice.setup
        training.workload = describing.workload_of(self.outline, self.job, self._identity, steps.cause, asked)
        if self.job.precision.dtype is Dtype.fp32 and not (asked.precision.dtype or tuned.lower_precisions):
            lower = lower_than(self.job.precision, training.workload.machine)
            rate = partial(matmul_rate, self.outline.device)
            gain = partial(prediction.gain_of_precision, self.job, step_s)
            tuned.lower_precisions = {name: gain(rate(each)) for name, each in LOWER.items() if each in lower}
        training.stopped = steps.shadow.stopped if leader.choice else None
        training.tuned = tuned
        training.left_out = leader.left_out
        training.applied = applied(leader.choice, leader.left_out) if leader.choice else []
        # A later run must try again after a failure, whose cause may have been mended.
        if self._is_main and len(leader.seconds) > 1 and not (tuned.first_failure or training.stopped):
            remembered.remember(self._identity, search.finished_trials())

    def announce(self, training: Training) -> None:
        """Say what it has settled on, unless that has been said."""
        settled_on = " ".join(training.applied)
        if self._is_main and settled_on != self._said:
            # Print above any progress bar. Creating tqdm's lock would stop the script from choosing a start method
            # for multiprocessing, so the lock is used only if a bar has created it already.
            tqdm.write(f"sweeper: settled on {training.outcome}.", file=sys.stderr, nolock=not tqdm._instances)
        self._said = settled_on

    def _neighbours(self, leader: Trial, step_s: float, steps_left: int) -> list[Neighbour]:
        """A script that asks for determinism must not depend on a timing."""
        if self.is_deterministic:
            return []
        found = prediction.neighbours(self.job, leader, step_s, steps_left)
        # A trial's time lacks the generation, which the script would take much longer for.
        speeds_up_generation = (
            leader.choice and leader.choice.setup.generation.active and "generation" not in leader.left_out
        )
        return [each for each in found if each.choice or not (self.tuning.pinned or speeds_up_generation)]

    def _with_rollouts(self, gain: float, step_s: float) -> float:
        """The gain on whole steps, from that on their training. One generation may serve several steps."""
        as_written_s = self.rollouts_s[0] / self.outline.steps_per_generation
        return (as_written_s + gain * step_s) / (fmean(self.rollouts_s[1:]) + step_s)

    def _departure(self, steps: Stepping) -> str | None:
        """Why the step did not run under the trial's setup, if so."""
        trial = self.search.trial
        if not trial.choice:
            return None
        trial.left_out = ranks.gather(steps.left_out)[0]
        trial.proofs = steps.shadow.proofs
        if steps.shadow.setup != trial.choice.setup:
            return "a step did not fit in memory under it, or failed"
        if not (steps.has_used_shadow or steps.awaits_check):
            return next(iter([*steps.failed.values(), *steps.left_out.values()]), "the step does not reach it")
        parent = self.search.tuned.trials[trial.parent].choice if trial.parent is not None else None
        new = [
            group
            for group, option in trial.choice.setup.options.items()
            if parent and parent.setup.options[group] != option
        ]
        return next((f"{group}: {steps.failed[group]}" for group in new if group in steps.failed), None)

    def _take_leader(self, steps: Stepping) -> None:
        leader = self.search.leader
        if not leader.choice:
            steps.release()
        elif self.search.previous is not leader:
            steps.switch(leader.choice.setup)
        for shadow in steps.shadows:
            shadow.end_trial()


def _stay_with(steps: Stepping, setup: Setup) -> None:
    steps.switch(setup)
    for shadow in steps.shadows:
        shadow.end_trial()


def graphs_of(steps: Stepping | None) -> int:
    """The number of graphs that have been compiled or captured so far."""
    lives = [shadow.live for shadow in steps.shadows if shadow.live] if steps else []
    return graph_count() + sum(change.captures() for live in lives for change in live.applied.changes.values())

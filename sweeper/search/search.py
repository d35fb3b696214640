"""The search: after each real step, which setup takes the next. It sees only numbers, so all ranks decide alike."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import fmean

from sweeper.records import Choice
from sweeper.records.trainings import Trial, Tuned
from sweeper.step_times import StepTime, step_time

FEWEST_OF_FIRST, FEWEST = 4, 2  # timed steps of the first setup, and of a challenger
MOST_TIMED, MOST_TAKEN = 24, 80  # steps of one setup; under graphs, most of the early ones are captures
TURN = 8  # steps that a challenger may have over the leader, before that is timed some more
CONFIDENT = 2.5  # standard errors
SAME_MEMORY = 1.01  # times the leader's peak
OVERRUN = 3  # times a trial's estimated cost, which it may always take


@dataclass
class Neighbour:
    choice: Choice | None  # None: the script as it is written
    gain: float  # the share of a step's time that it is likely to save
    cost_s: float  # of trying it: the check, compilation, and its steps if it is slower
    is_leaner: bool = False  # so it wins a tie


@dataclass(frozen=True)
class Step:
    tokens: int
    seconds: float
    peak_gb: float
    met_something_new: bool  # it has captured or compiled a graph


# Are given the leader, its time for the mean step, and the steps that are left.
Neighbours = Callable[[Trial, float, int], list[Neighbour]]


class Search:
    def __init__(self, tuned: Tuned, neighbours: Neighbours, min_gain: float) -> None:
        """It starts from the leader of `tuned`, and repeats none of its trials."""
        self.tuned = tuned
        self.neighbours = neighbours
        self.min_gain = min_gain
        self.current = tuned.leader  # the index of the trial that takes the next step
        self.previous: Trial | None = None  # that took the last step
        self._challenger: tuple[int, Neighbour] | None = None
        self._tokens: list[int] = []
        self._taken = 0  # steps since the challenger, or the search, began
        self._preparing_s = 0.0  # of the challenger's steps that have compiled or captured something
        self._has_switched = True

    @property
    def trial(self) -> Trial:
        return self.tuned.trials[self.current]

    @property
    def leader(self) -> Trial:
        return self.tuned.trials[self.tuned.leader]

    @property
    def mean_tokens(self) -> float:
        return max(1, fmean(self._tokens))

    @property
    def is_comparing_setups(self) -> bool:
        """Whether two setups take turns, neither of which is the script."""
        return bool(self._challenger and self._challenger[1].choice and self.leader.choice)

    def finished_trials(self) -> Tuned:
        """The findings without a comparison that has not ended, which a later run should make again."""
        return replace(self.tuned, trials=self.tuned.trials[:-1]) if self._challenger else self.tuned

    def time_of(self, trial: Trial) -> StepTime:
        return step_time(trial, self.mean_tokens)

    def record(self, step: Step, steps_left: int) -> None:
        """Take in the step that `trial` has just taken, and choose the next."""
        self.previous = trial = self.trial
        self._tokens.append(step.tokens)
        self._taken += 1
        if not trial.first_s:
            trial.first_tokens = step.tokens
            trial.first_s = step.seconds
        if step.met_something_new and trial is not self.leader:
            self._preparing_s += step.seconds
        if not (self._has_switched or step.met_something_new or trial.failure):
            trial.tokens.append(step.tokens)
            trial.seconds.append(step.seconds)
        if not (self._has_switched and trial.peak_gb):  # a first step's peak is the check's
            trial.peak_gb = step.peak_gb if len(trial.seconds) == 1 else max(trial.peak_gb, step.peak_gb)
        if step.met_something_new and not self._has_switched:
            self._end_overrun(steps_left)
        before = self.current
        self._choose(steps_left)
        self._has_switched = self.current != before

    def reopen(self) -> None:
        """Look for neighbours again, since the run has turned out to be longer."""
        self.tuned.settled = False
        self._has_switched = True

    def settle(self) -> None:
        self.current = self.tuned.leader
        self._challenger = None
        self.tuned.settled = True

    def _choose(self, steps_left: int) -> None:
        if self.leader.failure:  # nothing could be applied, so the script runs as it is
            self.tuned.trials.append(Trial(None))
            self.current = self.tuned.leader = len(self.tuned.trials) - 1
            return
        if self._challenger and not self._compare(steps_left):
            return
        self._challenger = None
        self.current = self.tuned.leader
        has_begun = any(len(trial.seconds) >= FEWEST_OF_FIRST for trial in self.tuned.trials)
        is_timed = len(self.leader.seconds) >= FEWEST_OF_FIRST or self._taken >= MOST_TAKEN
        if not (is_timed or (has_begun and not steps_left)):
            return
        neighbour = self._most_promising(steps_left) if steps_left else None
        if not neighbour:
            self.settle()
            return
        self.tuned.trials.append(Trial(neighbour.choice, parent=self.tuned.leader))
        self.current = len(self.tuned.trials) - 1
        self._challenger = self.current, neighbour
        self._taken = 0
        self._preparing_s = 0

    def _end_overrun(self, steps_left: int) -> None:
        """A model whose inputs vary may compile again at every step, for longer than that could ever repay."""
        if not self._challenger or self.trial is self.leader:
            return
        _, neighbour = self._challenger
        gain_s = neighbour.gain * self.time_of(self.leader).seconds * steps_left
        if self._preparing_s > max(OVERRUN * neighbour.cost_s, gain_s):
            self.trial.failure = f"it was still compiling or capturing after {self._preparing_s:.0f} s"

    def _compare(self, steps_left: int) -> bool:
        """Returns whether the challenger has won or lost. If not, it chooses which of the two is timed next."""
        assert self._challenger
        index, neighbour = self._challenger
        challenger = self.tuned.trials[index]
        leader = self.leader
        is_over = self._taken >= MOST_TAKEN or not steps_left
        if challenger.failure or (is_over and not challenger.seconds):
            return True
        if len(challenger.seconds) < FEWEST and not is_over:
            return False
        own = self.time_of(challenger)
        theirs = self.time_of(leader)
        margin = math.log(theirs.seconds / own.seconds) - self._needed_gain(challenger, neighbour)
        error = math.hypot(own.error, theirs.error)
        if is_over or abs(margin) > CONFIDENT * error or len(challenger.seconds) >= MOST_TIMED:
            if margin > 0:
                self.tuned.leader = index
            return True
        lead = len(challenger.seconds) - len(leader.seconds)
        at_stake_s = error * theirs.seconds * steps_left
        if self.current == index and lead >= TURN and at_stake_s > leader.first_s:
            self.current = self.tuned.leader
        elif lead <= 0:
            self.current = index
        return False

    def _needed_gain(self, challenger: Trial, neighbour: Neighbour) -> float:
        """The logarithm of the speed-up that a challenger must have. Of two that are close, the leaner wins."""
        leader = self.leader
        if neighbour.is_leaner:
            return -math.log(1 + self.min_gain)
        if leader.choice and challenger.peak_gb <= SAME_MEMORY * leader.peak_gb:
            return 0
        return math.log(1 + self.min_gain)

    def _most_promising(self, steps_left: int) -> Neighbour | None:
        """The untried neighbour whose likely gain over the rest of the run exceeds its cost by most, if any does."""
        step_s = self.time_of(self.leader).seconds
        tried = [trial.choice and trial.choice.setup for trial in self.tuned.trials]

        def profit_s(neighbour: Neighbour) -> float:
            return neighbour.gain * step_s * steps_left - neighbour.cost_s

        untried = (
            each
            for each in self._neighbours_of_leader(step_s, steps_left)
            if (each.choice and each.choice.setup) not in tried and profit_s(each) > 0
        )
        return max(untried, key=profit_s, default=None)

    def _neighbours_of_leader(self, step_s: float, steps_left: int) -> list[Neighbour]:
        """The script has those of the setup that it has beaten, which a longer run may have the time for."""
        leader = self.leader
        if leader.choice or leader.parent is None:
            return self.neighbours(leader, step_s, steps_left)
        beaten = self.tuned.trials[leader.parent]
        beaten_s = self.time_of(beaten).seconds
        found = self.neighbours(beaten, beaten_s, steps_left)
        return [replace(each, gain=1 - (1 - each.gain) * beaten_s / step_s, is_leaner=False) for each in found]

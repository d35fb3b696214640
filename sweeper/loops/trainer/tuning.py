"""One `train()` that tunes itself: its first real steps are the trials of a search."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from accelerate.utils import find_batch_size, send_to_device

from sweeper.errors import is_out_of_memory, summary
from sweeper.judge.precisions import LOWER, lower_than
from sweeper.loops.trainer import describing, remembered
from sweeper.loops.trainer.fitting import Fitting
from sweeper.loops.trainer.metering import Meter
from sweeper.loops.trainer.metrics import saved_metrics
from sweeper.loops.trainer.run import Run
from sweeper.loops.trainer.sizes import Sizes, prefix_gain, row_lengths
from sweeper.loops.trainer.wrapping import wrapped
from sweeper.options.compile import graph_count
from sweeper.options.precision import Dtype
from sweeper.options.setup import Setup
from sweeper.records import Choice, Winner
from sweeper.records.trainings import Training, Trial, Tuned, Tuning
from sweeper.runtime import ranks
from sweeper.search import prediction
from sweeper.search.job import JobFacts, matmul_rate
from sweeper.search.search import Neighbour, Search, Step
from sweeper.shadow.check import attempt, release_memory
from sweeper.shadow.recovery import Backup


class TuningRun(Run):
    job: JobFacts  # these three are known from the first step on
    search: Search
    _identity: str

    def __init__(self, trainer: Any, tuning: Tuning, strict: bool, note: Callable[[Training], None]) -> None:
        """Until the first step, the winner holds what must be known before it: the user's choices and the optimizer."""
        choice = tuning.choice if "fusion" in tuning.pinned else tuning.choice.with_named("fusion=optimizer")
        winner = Winner.unmeasured(choice, tuning.check, tuning.select.memory_gb)
        winner.left_out = {"budget": "the search sizes the checkpointing for the trainer's own batches too"}
        super().__init__(trainer, winner, strict, note=note)
        self.tuning = tuning
        self._meter = Meter(trainer.args.device)
        self._metering = ExitStack()
        self._is_searching = True
        self._has_given_up = False
        self._is_deterministic = trainer.args.full_determinism or torch.are_deterministic_algorithms_enabled()
        self._batches: list[Any] = []  # of the present step
        self._graphs_before = 0

    @contextmanager
    def attached(self) -> Iterator[None]:
        trainer = self.trainer
        with super().attached(), self._metering:
            self._metering.enter_context(wrapped(trainer.accelerator, "backward", self._meter.backward))
            with wrapped(trainer.callback_handler, "on_step_end", self._on_step_end):
                yield

    # The trainer's step

    def _get_batch_samples(self, own: Callable[..., Any], batches: Iterator[Any], count: int, device: Any) -> Any:
        if self._is_searching:
            self._meter.start()
            self._graphs_before = self._graphs()
        if self._runs_as_written:
            self._fetched, labels = own(batches, count, device)
        else:
            _, labels = super()._get_batch_samples(own, batches, count, device)
        self._batches = self._fetched if self._is_searching else []
        return self._fetched, labels

    def _training_step(self, own: Callable[..., Any], model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        if self._fetched and self._is_searching:
            self._begin_step()
        if not self._runs_as_written:
            if self._fetched and self._is_searching:
                self._take_trials_setup()
            return super()._training_step(own, model, inputs, num_items_in_batch)
        self._training.steps += bool(self._fetched)
        self._fetched = []
        arguments = send_to_device((inputs, num_items_in_batch), self.trainer.args.device)
        if self._has_given_up or self.search.trial is self.search.leader:
            return own(model, *arguments)
        return self._try_as_written(own, model, *arguments)

    def _begin_step(self) -> None:
        """A model or a batch that cannot even be described must not end the run."""

        def describe() -> None:
            before = self.steps
            if self.start() is before:  # the first step is counted as its setup is predicted
                self._count(self._fetched)

        why = ranks.agreed(attempt(describe))
        if why:
            self._has_given_up = True
            self._is_searching = False
            self._finish_steps()
            self._training.applied = []
            self._training.left_out = {"the search": why}
            self.applied.say(f"The script runs as it is written, since sweeper cannot size its job: {why}.")

    def _try_as_written(self, own: Callable[..., Any], model: Any, inputs: Any, divisor: Any) -> Any:
        """If the script turns out not to fit, the leader takes the rest of the step, on the trainer's own batches."""
        assert self.steps
        trial = self.search.trial
        if not trial.failure:
            weights = [weight for weight in self.trainer.model.parameters() if weight.requires_grad]
            backup, restore_metrics = Backup(weights, self.trainer.args.device), saved_metrics(self.trainer)
            try:
                return own(model, inputs, divisor)
            except Exception as error:
                if not (is_out_of_memory(error) and backup.is_complete and self.steps.can_repeat_batches):
                    raise
                trial.failure = summary(error)
            backup.restore()
            restore_metrics()
            release_memory()
            self.applied.say(f"A micro-batch as the script wrote it failed with {trial.failure}. It is run again.")
        return self.steps.take(own, model, inputs, divisor)

    def _on_step_end(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_searching and self._batches:
            self._record_step()
        return own(*args, **kwargs)

    # The search

    @property
    def _runs_as_written(self) -> bool:
        return self._has_given_up or (bool(self.steps) and not self.search.trial.choice)

    def _first_setup(self) -> Setup:
        trainer, tuning = self.trainer, self.tuning
        limit_gb = tuning.select.memory_gb
        self.job = job = describing.facts_for_search(trainer, tuning.choice.setup, tuning.pinned, limit_gb)
        self._identity = describing.identity(trainer, job, (tuning, self._is_deterministic))
        self._count(self._fetched)
        tuned = remembered.recall(self._identity)
        tuned = tuned or Tuned([Trial(describing.likely_winner(trainer, job, tuning.choice))])
        self.search = Search(tuned, self._neighbours, tuning.select.min_gain)
        choice = self.search.leader.choice or tuning.choice.with_named("budget=8k")
        winner = replace(self.winner, setup=choice.setup, overrides=choice.overrides)
        self._fitting = Fitting(winner, trainer.model, self.applied.say)
        return choice.setup

    def _neighbours(self, leader: Trial, step_s: float, steps_left: int) -> list[Neighbour]:
        """A script that asks for determinism must not depend on a timing."""
        if self._is_deterministic:
            return []
        found = prediction.neighbours(self.job, leader, step_s, steps_left)
        return [each for each in found if each.choice or not self.tuning.pinned]

    def _count(self, batches: list[Any]) -> None:
        """Add a step's sizes to what is known of the job. The largest rank's count, since the others wait for it."""
        job = self.job
        lengths = [length for batch in batches for length in row_lengths(batch)]
        lengths = lengths or [1] * sum(find_batch_size(batch) or 1 for batch in batches)
        lengths, sizes = max(ranks.gather((lengths, Sizes.of(batches))), key=lambda each: sum(each[0]))
        job.prefix_gains.append(min(ranks.gather(prefix_gain(batches, job.fills_budget))))
        job.lengths += lengths
        job.step_tokens.append(max(1, sum(lengths)))
        job.padded_tokens.append(max(sizes.step, job.step_tokens[-1]))
        job.largest_batch = max(job.largest_batch, sizes.batch)
        job.unsplittable = max(job.unsplittable, sizes.unsplittable(job.room.rebatches))

    def _take_trials_setup(self) -> None:
        assert self.steps
        assert self.search.trial.choice
        if self.search.is_comparing_setups:
            self.steps.switch(self.search.trial.choice.setup, on_trial=True)
        else:
            self.steps.stay_with(self.search.trial.choice.setup)

    def _record_step(self) -> None:
        assert self.steps
        search, state = self.search, self.trainer.state
        seconds, peak = self._meter.stop()
        if search.trial.choice and self.steps.shadow.live:
            peak += self.steps.shadow.live.applied.pooled_bytes
        own = seconds, peak, self._graphs() != self._graphs_before, self._departure()
        everyone, peaks, new_graphs, departures = zip(*ranks.gather(own), strict=True)
        departure = next(filter(None, departures), None)
        has_stepped_down = departure and search.trial is search.leader and self.steps.has_used_shadow
        has_stepped_down = all(ranks.gather(has_stepped_down))
        if not has_stepped_down:
            search.trial.failure = search.trial.failure or departure
        search.trial.failure = ranks.agreed(search.trial.failure)
        step = Step(self.job.step_tokens[-1], max(everyone), max(peaks) / 1e9, any(new_graphs))
        search.record(step, steps_left=max(0, state.max_steps - state.global_step))
        if has_stepped_down:  # memory is too short for trials
            search.settle()
        if self._runs_as_written:
            self.steps.pause()
        if search.tuned.settled:
            self._settle()

    def _departure(self) -> str | None:
        """Why the step did not run under the trial's setup, if so."""
        assert self.steps
        trial, steps = self.search.trial, self.steps
        if not trial.choice:
            return None
        trial.left_out = ranks.gather(steps.left_out)[0]
        trial.proofs = steps.shadow.proofs
        if steps.shadow.setup != trial.choice.setup:
            return "a step did not fit in memory under it, or failed"
        if not (steps.has_used_shadow or steps.awaits_check):
            return next(iter(steps.left_out.values()), "the trainer's step does not reach it")
        parent = self.search.tuned.trials[trial.parent].choice if trial.parent is not None else None
        new = [
            group
            for group, option in trial.choice.setup.options.items()
            if parent and parent.setup.options[group] != option
        ]
        return next((f"{group}: {steps.failed[group]}" for group in new if group in steps.failed), None)

    def _graphs(self) -> int:
        live = self.steps and self.steps.shadow.live
        return graph_count() + sum(change.captures() for change in (live.applied.changes.values() if live else ()))

    def _settle(self) -> None:
        assert self.steps
        leader = self.search.leader
        self._is_searching = False
        self._metering.close()
        if not leader.choice:
            self.steps.release()
        elif self.search.previous is not leader:
            self.steps.stay_with(leader.choice.setup)
        for shadow in self.steps.shadows:
            shadow.end_trial()
        self._conclude()
        if self.trainer.is_world_process_zero():
            print(f"sweeper: settled on {self._training.outcome}.", file=sys.stderr)

    def _conclude(self) -> None:
        """Bring the note of this training up to date, and keep the findings for the job's next run."""
        assert self.steps
        search, training, tuned, leader = self.search, self._training, self.search.tuned, self.search.leader
        if leader.choice and search.previous is leader:
            leader.choice = leader.choice.as_setup(self.steps.shadow.setup)
        step_s = search.time_of(leader).seconds
        script = next((trial for trial in tuned.trials if not trial.choice and trial.seconds), None)
        tuned.is_measured = bool(script and leader.seconds)
        tuned.gain = (
            search.time_of(script).seconds / step_s if script else prediction.estimated_gain(self.job, leader, step_s)
        )
        training.workload = describing.workload_of(
            self.trainer, self.job, self._identity, self.steps.cause, self.tuning.choice.setup
        )
        if self.job.precision.dtype is Dtype.fp32 and not (self.winner.asks_for_precision or tuned.lower_precisions):
            lower = lower_than(self.job.precision, training.workload.machine)
            rate = partial(matmul_rate, self.trainer.args.device)
            gain = partial(prediction.gain_of_precision, self.job, step_s)
            tuned.lower_precisions = {name: gain(rate(each)) for name, each in LOWER.items() if each in lower}
        training.tuned = tuned
        training.left_out = leader.left_out
        training.applied = self._overrides_of(leader.choice, leader.left_out) if leader.choice else []
        self._note(training)
        if self.trainer.is_world_process_zero() and len(leader.seconds) > 1:
            remembered.remember(self._identity, search.finished_trials())

    # What is said

    def _choice(self) -> Choice:
        return self.search.trial.choice or super()._choice()

    def _expected(self, left_out: dict[str, str]) -> dict[str, str]:
        """The user has not asked for the options that the search has chosen."""
        return {group: why for group, why in left_out.items() if group not in self.tuning.pinned}

    def _finish(self) -> None:
        if self.steps and self.search.previous:
            self._conclude()
        super()._finish()

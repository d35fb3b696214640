"""One `train()` that tunes itself: its first real steps are the trials of a search."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from accelerate.utils import send_to_device

from sweeper.errors import is_out_of_memory, summary
from sweeper.loops.trainer.metrics import saved_metrics
from sweeper.loops.trainer.outline import outline_of
from sweeper.loops.trainer.run import Run
from sweeper.loops.trainer.wrapping import wrapped
from sweeper.loops.tuner import Tuner, open_winner
from sweeper.models.traversal import trainable_weights
from sweeper.options.setup import Setup
from sweeper.records.trainings import Training, Tuning
from sweeper.runtime import ranks
from sweeper.shadow.check import attempt, release_memory
from sweeper.shadow.recovery import Backup


class TuningRun(Run):
    def __init__(self, trainer: Any, tuning: Tuning, strict: bool, note: Callable[[Training], None]) -> None:
        super().__init__(trainer, open_winner(tuning), strict, note=note)
        self.tuning = tuning
        self._metering = ExitStack()
        self._has_given_up = False
        self._is_in_timed_step = False

    @contextmanager
    def attached(self) -> Iterator[None]:
        with (
            super().attached(),
            self._metering,
            wrapped(self.trainer.callback_handler, "on_step_end", self._on_step_end),
        ):
            yield

    @property
    def _is_searching(self) -> bool:
        return not self._has_given_up and (not self.tuner or self.tuner.is_searching)

    @property
    def _runs_as_written(self) -> bool:
        return self._has_given_up or bool(self.tuner and not self.tuner.choice)

    def _first_setup(self) -> Setup:
        trainer = self.trainer
        outline = outline_of(trainer, self.tuning.choice.setup)
        self.tuner = Tuner(self.tuning, outline, self._fetched, trainer.args.full_determinism)
        self.tuner.rollouts_s = self._halves.rollouts_s
        self._metering.enter_context(wrapped(trainer.accelerator, "backward", self.tuner.meter.backward))
        self.tuner.start_step(None)
        return super()._first_setup()

    def _get_batch_samples(self, own: Callable[..., Any], batches: Iterator[Any], count: int, device: Any) -> Any:
        if self.tuner and self._is_searching:
            self.tuner.start_step(self.steps)
        if not self._runs_as_written:
            return super()._get_batch_samples(own, batches, count, device)
        self._fetched, labels = own(batches, count, device)
        return self._fetched, labels

    def _training_step(self, own: Callable[..., Any], model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        if self._fetched and self._is_searching:
            self._begin_step()
        if not self._runs_as_written:
            return super()._training_step(own, model, inputs, num_items_in_batch)
        self.training.steps += bool(self._fetched)
        self._fetched = []
        arguments = send_to_device((inputs, num_items_in_batch), self.trainer.args.device)
        if not self.tuner or self.tuner.search.trial is self.tuner.search.leader:
            return own(model, *arguments)
        return self._try_as_written(own, model, *arguments)

    @contextmanager
    def _rolling_out(self) -> Iterator[None]:
        """The first rollouts are made as the script wrote it, since they show the job's sizes. No trial times any."""
        with super()._rolling_out() if self.tuner and not self._runs_as_written else nullcontext():
            yield
        if self.tuner and self._is_searching:
            self.tuner.start_step(self.steps)

    def _begin_step(self) -> None:
        """A model or a batch that cannot even be described must not end the run."""

        def describe() -> None:
            before = self.steps
            if self.start() is before:  # the first step is counted as its setup is predicted
                assert self.tuner
                self.tuner.count(self._fetched)

        why = ranks.agreed(attempt(describe))
        self._is_in_timed_step = not why
        if why:
            self._has_given_up = True
            self.tuner = None
            self._finish_steps()
            self.training.applied = []
            self.training.left_out = {"the search": why}
            self.applied.say(f"The script runs as it is written, since sweeper cannot size its job: {why}.")
        elif self.tuner and self.tuner.choice:
            self.tuner.take_setup(self.start())

    def _try_as_written(self, own: Callable[..., Any], model: Any, inputs: Any, divisor: Any) -> Any:
        """If the script turns out not to fit, the leader takes the rest of the step, on the trainer's own batches."""
        assert self.steps
        assert self.tuner
        trial = self.tuner.search.trial
        if not trial.failure:
            weights = trainable_weights(self.trainer.model)
            backup = Backup(weights, self.trainer.args.device)
            restore_metrics = saved_metrics(self.trainer)
            try:
                return own(model, inputs, divisor)
            except Exception as error:
                if not (is_out_of_memory(error) and backup.is_complete and self.steps.dispatched.can_repeat_batches):
                    raise
                trial.failure = summary(error)
            backup.restore()
            restore_metrics()
            release_memory()
            self.applied.say(f"A micro-batch as the script wrote it failed with {trial.failure}. It is run again.")
        return self.steps.take(own, model, inputs, divisor)

    def _on_step_end(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        tuner = self.tuner
        steps = self.steps
        state = self.trainer.state
        if tuner and steps and self._is_in_timed_step:
            self._is_in_timed_step = False
            tuner.end_step(steps, steps_left=max(0, state.max_steps - state.global_step))
            if not tuner.is_searching:
                self._metering.close()
                self.conclude(steps)
                tuner.announce(self.training)
        return own(*args, **kwargs)

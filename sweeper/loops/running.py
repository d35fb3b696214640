"""What a training under `sweeper run` says and notes, whichever loop it has."""

from collections.abc import Callable
from typing import Any

import torch

from sweeper.loops import fitting
from sweeper.loops.applied import Applied
from sweeper.loops.differences import warn_of_differences
from sweeper.loops.fitting import Fitting
from sweeper.loops.tuner import Stepping, Tuner
from sweeper.options.checkpointing import CheckpointMode
from sweeper.options.precision import Dtype
from sweeper.options.setup import Setup
from sweeper.records import Choice, Winner, group_of
from sweeper.records.trainings import Training
from sweeper.shadow import install, precision


class Running:
    def __init__(
        self, name: str, winner: Winner, device: torch.device, strict: bool, note: Callable[[Training], None]
    ) -> None:
        """`note` is told what is applied, whenever that changes, and at the end."""
        self.winner = winner
        self.applied = Applied(winner.setup, device, strict)
        self.tuner: Tuner | None = None  # of a run that tunes itself, from its first step on
        self.training = Training(name)
        self.note = note
        self._fitting: Fitting | None = None  # a cell measures its setup as it is
        self._in_use: Setup | None = None  # as the note has it

    def report(self, steps: Stepping) -> None:
        self.applied.proofs = steps.shadow.proofs
        left_out = steps.left_out
        self.applied.report(left_out, self._expected(left_out))
        in_use = steps.shadow.setup if steps.has_used_shadow else None
        if in_use is not self._in_use or left_out != self.training.left_out:
            self._in_use = in_use
            self.training.applied = self._overrides_of(self._choice().as_setup(in_use), left_out) if in_use else []
            self.training.left_out = left_out
            self.note(self.training)

    def conclude(self, steps: Stepping) -> None:
        """Note what the search has found so far."""
        if self.tuner and self.tuner.search.previous:
            self.tuner.conclude(steps, self.training, self._overrides_of)
        self.note(self.training)

    def _expected(self, left_out: dict[str, str]) -> dict[str, str]:
        """The groups that are left out and need no warning, such as those that a search has chosen."""
        if not self.tuner:
            return self.winner.left_out
        return {group: why for group, why in left_out.items() if group not in self.tuner.tuning.pinned}

    def _overrides_of(self, choice: Choice, left_out: dict[str, str]) -> list[str]:
        """The overrides that act, at least in part."""
        groups = {
            group for group in install.groups_of(choice.setup) if left_out.get(group, " only)").endswith(" only)")
        }
        if not self.winner.asks_for_precision:
            groups.discard("precision")
        tuner = self.tuner
        has_none_to_switch_off = tuner and not tuner.job.checkpoints and "checkpointing" not in tuner.tuning.pinned
        if has_none_to_switch_off and choice.setup.checkpointing.mode is CheckpointMode.none:
            groups.discard("checkpointing")
        return [word for word in choice.overrides if group_of(word) in groups]

    def _choice(self) -> Choice:
        """The setup that it set out with, as it was spelt."""
        return (self.tuner and self.tuner.choice) or Choice(self.winner.setup, self.winner.overrides)

    def _setup_for(self, model: Any, autocast: Dtype | None, args: Any = None) -> Setup:
        """The first setup: the search's, or the winner's as far as this device and this model take it."""
        if self.tuner:
            first = self.tuner.first_winner(self.winner)
            self._fitting = Fitting(first, model, self.applied.say)
            return first.setup
        winner = self.winner
        warn_of_differences(winner, install.unwrapped(model), args)
        own_precision = precision.as_written(model, autocast)
        setup = fitting.on_device(winner.setup, model, own_precision, winner.asks_for_precision)
        named = self._choice().options
        departures = [
            word for word in fitting.changes(winner, winner.setup, setup).split() if named.get(group_of(word)) != "auto"
        ]
        if departures:
            self.applied.say(f"To run on this device and model, the winner takes {' '.join(departures)}.")
        self._fitting = Fitting(winner, model, self.applied.say)
        return setup

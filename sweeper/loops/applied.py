"""What the user is shown of a winner in their own training, whichever loop that has."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from sweeper.errors import BadInput, warn
from sweeper.options.setup import Setup
from sweeper.runtime import ranks


class Applied:
    """A winner's setup in a training loop."""

    def __init__(self, setup: Setup, device: torch.device, strict: bool = False) -> None:
        self.left_out: dict[str, str] = {}  # by option group: why it does not run here
        self.proofs: list[str] = []
        self.fused_optimizer = setup.fusion.optimizer
        self._precision = setup.precision
        self._device = device
        self._strict = strict
        self._said: set[str] = set()

    def autocast(self) -> AbstractContextManager[Any]:
        """The winner's autocast, for a script that wants it outside the training step too."""
        mixed = self._precision.mixed
        return torch.autocast(self._device.type, self._precision.torch_dtype if mixed else None, enabled=mixed)

    def undo(self) -> None:
        """Give back the memory that the setup holds. The model itself has nothing to undo."""

    def say(self, message: str) -> None:
        """Warn once of a departure from the winner, or with `strict`, refuse it."""
        if self._strict:
            raise BadInput(message)
        if message not in self._said and not ranks.own():
            warn(message)
        self._said.add(message)

    def report(self, left_out: dict[str, str], expected: dict[str, str]) -> None:
        """Name the groups that are newly left out, but for those that the winner was measured without."""
        by_cause: dict[str, list[str]] = {}
        for group, why in left_out.items():
            if why not in (self.left_out.get(group), expected.get(group)):
                by_cause.setdefault(why, []).append(group)
        self.left_out = left_out
        if by_cause:
            lines = "".join(f"\n  {', '.join(groups)}: {why}" for why, groups in by_cause.items())
            self.say(f"Parts of the setup are left out, so that the training stays the same:{lines}")

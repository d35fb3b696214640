"""Keeping a cell's command from changing the user's files. It imports only the standard library, as the hook does."""

import subprocess
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from pathlib import Path

from sweeper.guard import landlock, overlay


class GuardKind(StrEnum):
    """The ways to guard a user's files, from the strongest to the weakest."""

    overlay = auto()  # the command sees a private copy of all files
    landlock = auto()  # Python's writes go to a private folder, and the kernel denies all others
    python = auto()  # Python's writes go to a private folder, and nothing stops the others

    def is_weaker_than(self, other: "GuardKind") -> bool:
        return list(GuardKind).index(self) > list(GuardKind).index(other)


@dataclass(frozen=True)
class Guard:
    kind: GuardKind
    scratch: Path  # an empty folder, which the command may write, and which takes all its changes
    writable: list[Path]  # the paths whose changes stay
    cwd: Path
    command: list[str]

    def enter(self) -> None:
        """Confine this process and its descendants. It must have only one thread, as between fork and exec."""
        if self.kind is GuardKind.overlay:
            overlay.enter(self.scratch, self.writable, self.cwd, self.command)
        elif self.kind is GuardKind.landlock:
            landlock.enter([self.scratch, *self.writable])

    @property
    def redirection(self) -> list[str]:
        """The folder that takes Python's writes, and then the paths that they may reach. Empty under an overlay."""
        if self.kind is GuardKind.overlay:
            return []
        return [str(path) for path in (self.scratch / "changes", self.scratch, *self.writable)]

    def or_next_that_works(self) -> "Guard":
        """This guard, or else the strongest that this machine allows."""
        kinds = [kind for kind in GuardKind if not self.kind.is_weaker_than(kind)]
        guards = (replace(self, kind=kind) for kind in kinds)
        return next(guard for guard in guards if guard._works())

    def _works(self) -> bool:
        """Tried in a process of its own, since neither a namespace nor a restriction can be left again."""
        try:
            subprocess.run(["/bin/sh", "-c", ":"], preexec_fn=self.enter, check=True)
        except (subprocess.SubprocessError, OSError):
            return False
        return True

"""What one `train()` under `sweeper run` has done: the note that its process leaves for the command's end."""

import shlex
from dataclasses import dataclass, field

from sweeper.config import Check, Select
from sweeper.records.choice import Choice, Prepared


@dataclass
class Tuning:
    """What the user asks of a run that tunes itself."""

    choice: Choice  # the default options, but for those of the pinned groups
    pinned: list[str]  # the groups that the search leaves as they are
    check: Check
    select: Select


@dataclass
class Trial:
    """A setup, and the real steps that were timed under it."""

    choice: Choice | None  # None: the script as it is written
    parent: int | None = None  # the index of the trial that led when this one began
    tokens: list[int] = field(default_factory=list)  # of each step that met nothing new, such as a kernel to compile
    seconds: list[float] = field(default_factory=list)
    first_tokens: int = 0
    first_s: float = 0  # of its first step, with the check and the compilation
    peak_gb: float = 0
    failure: str | None = None
    left_out: dict[str, str] = field(default_factory=dict)  # by group: why
    proofs: list[str] = field(default_factory=list)


@dataclass
class Tuned:
    """What a run that tunes itself has found."""

    trials: list[Trial]
    leader: int = 0
    settled: bool = False  # no further trial is worth its cost
    gain: float | None = None  # of the leader, on the script as it is written
    is_measured: bool = False  # otherwise that is an estimate
    lower_precisions: dict[str, float] = field(default_factory=dict)  # for an fp32 script: their estimated gains

    @property
    def first_failure(self) -> str | None:
        """Why the setup that it started from could not be applied."""
        return next((trial.failure for trial in self.trials if trial.failure and trial.parent is None), None)


@dataclass
class Training:
    trainer: str  # the name of its class
    steps: int = 0
    applied: list[str] = field(default_factory=list)  # the overrides that its latest step ran under
    left_out: dict[str, str] = field(default_factory=dict)  # by group: why
    obstacle: str | None = None  # why it runs as it is written, from its start
    stopped: str | None = None  # why it does from some later step on
    notes: list[str] = field(default_factory=list)
    # These two are of a run that tunes itself, once it has taken a step.
    workload: Prepared | None = None
    tuned: Tuned | None = None

    @property
    def outcome(self) -> str:
        """The setup that its search has found, and the gain."""
        assert self.tuned
        if self.stopped:
            return f"the script as written, since {self.stopped}"
        if not self.applied:
            if self.tuned.first_failure:
                return f"the script as written, since no setup could be applied ({self.tuned.first_failure})"
            if self.tuned.trials[self.tuned.leader].choice:
                return "the script as written, since no option has anything to act on"
            if len(self.tuned.trials) == 1:
                return "the script as written, since it compiles its model itself"
            return "the script as written, which no setup beat (measured)"
        if self.tuned.is_measured:
            return f"{shlex.join(self.applied)}, at {self.tuned.gain:.2f}x the script's speed (measured)"
        return f"{shlex.join(self.applied)}, at about {self.tuned.gain:.1f}x the script's speed (estimated)"

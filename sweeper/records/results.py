"""One cell's measurements: the content of its result.json and distances.json."""

import signal
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Literal, Self

from sweeper.config import Machine
from sweeper.guard import GuardKind
from sweeper.options.base import Bound
from sweeper.records.survey import Survey
from sweeper.redaction import redact

Status = Literal[
    "ok", "unsupported", "oom", "timeout", "crashed", "cancelled", "preempted", "lost", "skipped", "pending"
]
INTERRUPTED: tuple[Status, ...] = ("lost", "preempted")
UNFINISHED: tuple[Status, ...] = ("cancelled", *INTERRUPTED)
FAILED: tuple[Status, ...] = ("crashed", "timeout", "oom")

# A worker's exit status when the disk is too full for its result. From sysexits.h: cannot create output.
EXIT_DISK_FULL = 73


@dataclass
class Fingerprints:
    weights: str
    examples: str
    gradients: str


@dataclass
class Speed:
    step_tokens: list[int]  # real tokens, without padding
    first_pass_s: list[float]  # by step
    passes_s: list[list[float]]  # by pass, then by step
    padding: float  # the fraction of computed tokens that are padding
    losses: list[float] = field(default_factory=list)  # of the first steps, the warm-up's included
    flops_per_token: float | None = None
    stopped_early: bool = False  # a clear loser of a search, timed on its first step alone
    crowded: bool = False  # it met CPU contention, so it may really be many times faster
    shares: dict[Bound, float] = field(default_factory=dict)  # of the first step's time; a search's cells on a GPU
    new_shapes_s: float = 0  # what a script's mean step takes longer, since its batches are not those of an earlier one
    generation_s_per_token: float = 0  # of a trainer that generates its batches; its steps are timed without that

    @property
    def timed_s(self) -> float:
        return sum(map(sum, self.passes_s))

    @property
    def tokens_per_s(self) -> float:
        training_s = self.timed_s / len(self.passes_s) + len(self.step_tokens) * self.new_shapes_s
        return self._rate(sum(self.step_tokens), training_s)

    @property
    def first_step_tokens_per_s(self) -> float:
        return self._rate(self.step_tokens[0], fmean(steps_s[0] for steps_s in self.passes_s) + self.new_shapes_s)

    @property
    def first_pass_tokens_per_s(self) -> float:
        return self._rate(sum(self.step_tokens), sum(self.first_pass_s))

    def _rate(self, tokens: int, training_s: float) -> float:
        return tokens / (training_s + tokens * self.generation_s_per_token)


@dataclass
class Memory:
    allocated_gb: float  # on a CPU, resident
    reserved_gb: float | None
    host_gb: float = 0  # host memory held between steps
    resting_gb: float | None = None  # GPU memory held between steps
    offloaded_gb: float = 0  # pinned host memory that the setup's offload holds
    kept_gb_per_token: float | None = None  # of a searched, checkpointed cell: what it would keep without checkpointing


@dataclass
class Update:
    """The tensor whose update differs most from a plain fp32 optimizer's, given the same gradient."""

    tensor: str
    error: float


@dataclass
class DropoutSamples:
    """What dropout does to one short example under each of several seeds. Gradients are relative to that without it."""

    losses: list[float]  # the change in the per-token losses, along a seeded direction
    projections: list[float]  # the change in the gradient, likewise
    gains: list[float]  # the same, along the gradient itself
    spreads: list[float]  # the distance between the gradients of two seeds


@dataclass
class Randomness:
    """When a model draws random numbers."""

    rates: dict[str, float]  # the dropout rates that the checked steps switch off, by name
    undisabled: str | None = None  # a module that draws even so
    drops: bool = False  # whether it draws with the rates on
    in_backward: bool = False  # and whether its backward pass then draws new numbers
    samples: DropoutSamples | None = None  # in fp32 only, as is the rest
    draws: str = ""  # a digest of the generators' state after the first sample
    draws_without: dict[str, str] = field(default_factory=dict)  # the same with one rate off, by its name
    unsampled: list[str] = field(default_factory=list)  # the rates that act in a whole step, but not in the samples


@dataclass
class Result:
    status: Status
    reason: str | None = None
    machine: Machine | None = None
    fingerprints: Fingerprints | None = None
    speed: Speed | None = None
    memory: Memory | None = None  # of the rank that needs most
    rank_peaks_gb: list[float] = field(default_factory=list)  # each rank's `allocated_gb`
    update: Update | None = None
    noise: dict[str, float] = field(default_factory=dict)  # reference only: rounding noise per tensor / gradient norm
    # These two are measured in the reference, and in cells that run the user's code.
    dry_run: dict[str, list[float]] = field(default_factory=dict)  # clipping and the optimizer, on seeded gradients
    own_run: dict[str, float] = field(default_factory=dict)  # in fp32: their errors on the model's own gradient
    randomness: Randomness | None = None
    rounds: dict[str, list[float]] = field(default_factory=dict)  # a re-timing job's seconds, by cell and round
    cycle: int = 1  # the number of rounds after which the same steps repeat
    startup_s: float | None = None
    total_s: float | None = None
    proofs: list[str] = field(default_factory=list)  # evidence that each option took effect
    uncovered: list[str] = field(default_factory=list)  # what a twin had to leave out
    warnings: list[str] = field(default_factory=list)
    faults: dict[str, str] = field(default_factory=dict)  # by check: what went wrong, whatever the thresholds
    stand_ins: dict[str, float] = field(default_factory=dict)  # by kernel: error against its reference implementation
    sources: dict[str, str] = field(default_factory=dict)  # the user's code that ran: path -> digest
    left_out: dict[str, str] = field(default_factory=dict)  # by group: why it did not run in a user's trainer
    peaks_by_length: dict[int, float] = field(default_factory=dict)  # a sizing job's: GB for one example of that length
    goes_on: bool = False  # its process is as it was before the cell, and can measure another
    survey: Survey | None = None
    guard: GuardKind | None = None  # if its command was not started: the weaker guard that it would have had

    def redacted(self) -> Self:
        """A copy without the secrets that this process knows, in all that may quote an error."""
        return replace(
            self,
            reason=self.reason and redact(self.reason),
            warnings=list(map(redact, self.warnings)),
            left_out={group: redact(why) for group, why in self.left_out.items()},
        )


PREEMPTED = Result("preempted", "it was told to stop (SIGTERM)")


def result_of_exit(code: int) -> Result:
    """The result of a process that exited without writing one. A negative `code` is the signal that killed it."""
    if code == -signal.SIGKILL:
        return Result("oom", "killed by SIGKILL, which is how the kernel ends a process when memory runs out")
    if code == -signal.SIGTERM:
        return PREEMPTED
    if code == EXIT_DISK_FULL:
        return Result("lost", "the disk is full")
    if code < 0:
        return Result("crashed", f"killed by signal {-code} ({signal.strsignal(-code)})")
    return Result("crashed", f"exited with status {code} before it had a result")


@dataclass
class Distances:
    """How far a cell's step is from the reference's. Free of thresholds, so that it is computed only once."""

    between: list[str]  # the checksums of the two sets of gradients
    loss: float  # relative error of the step's loss
    token_loss: float  # relative error of the vector of per-token losses
    outputs: list[float]  # relative error of each layer's output
    names: list[str]  # of the tensors; the next four lists follow this order
    sizes: list[int]
    norms: list[float]  # of the reference's gradients
    own_norms: list[float]
    gaps: list[float]  # norms of the differences
    non_finite: list[str]  # left out of the figures above
    later: "Distances | None" = None  # the same distances for the later step
    noise: list[float] = field(default_factory=list)  # the reference's rounding noise per tensor; empty if unknown
    variants: "dict[str, Distances]" = field(default_factory=dict)  # of the same step in other micro-batches
    generation: float = 0  # relative error of the logits in generating

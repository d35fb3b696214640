"""The judged sweep: the content of report.json and winner.yaml, and the output of `compare --json`."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self, cast

from sweeper.config import Check, DeviceKind, Lengths, Machine, Select, Workload
from sweeper.options.setup import Setup
from sweeper.options.trainer import TrainerKind
from sweeper.records.choice import Choice
from sweeper.records.manifest import FORMAT, Role
from sweeper.records.results import Fingerprints, Status
from sweeper.records.script import Script

Verdict = Literal["equivalent", "different", "unchecked"]
Unfinished = Literal["stopped", "out_of_time"]
Logic = Literal["passed", "failed", "not_run"]


@dataclass
class Errors:
    """A cell's errors, relative to the reference."""

    loss: float
    token_loss: float
    grad: float
    cosine: float
    worst_tensor: str
    worst_tensor_error: float
    by_layer: dict[str, float]  # of each layer's whole gradient; "other" is the tensors outside any layer


@dataclass
class Diagnosis:
    """Where a cell with the verdict `different` goes wrong."""

    check: str  # logic, rounding, update, randomness, kernel, packing, cache, generation or training
    tensors: list[str] = field(default_factory=list)  # the worst first
    direction: Literal["forward", "backward"] | None = None
    layer: int | None = None  # the first layer that differs, in that direction
    options: list[str] = field(default_factory=list)  # the overrides that only failing cells have


@dataclass
class Seconds:
    total: float | None = None
    startup: float | None = None
    timed: float | None = None


@dataclass
class CellReport:
    id: str
    label: str
    name: str | None
    roles: list[Role]
    options: dict[str, str]
    overrides: list[str]
    status: Status
    verdict: Verdict = "unchecked"
    logic: Logic = "not_run"
    twin: str | None = None
    provisional: bool = False  # it would win, but its logic check has not run
    reason: str | None = None
    diagnosis: Diagnosis | None = None
    would_pass: list[str] = field(default_factory=list)  # the thresholds at which a different cell would pass
    tokens_per_s: float | None = None
    processes: int = 1  # one GPU each; the speed is their total, and the memory the largest one's
    tokens_per_s_per_gpu: float | None = None
    scaling: float | None = None  # that, as a share of the same setup's in the smallest layout that fits
    scaling_against: str | None = None  # that layout's cell
    first_pass_tokens_per_s: float | None = None
    generating_s: float | None = None  # of the mean step, if the trainer generates its batches
    training_s: float | None = None  # the rest of that step
    padding: float | None = None
    share_of_peak: float | None = None  # MFU, against the device's dense 16-bit peak
    speedup: float | None = None
    speedup_interval: tuple[float, float] | None = None
    retimed: bool = False  # its speed comes from interleaved re-timing
    peak_memory_gb: float | None = None
    rank_peaks_gb: list[float] = field(default_factory=list)  # each process's own
    reserved_memory_gb: float | None = None
    host_memory_gb: float | None = None  # that its offload pins, in each process
    losses: list[float] = field(default_factory=list)  # by timed step, over the first passes
    errors: Errors | None = None
    seconds: Seconds = field(default_factory=Seconds)
    device: str | None = None
    fingerprints: Fingerprints | None = None
    bit_exact: bool | None = None  # whether a deterministic cell's two runs matched bit for bit
    determinism_cost: float | None = None  # the share of speed lost, against the same setup without determinism
    determinism_cost_interval: tuple[float, float] | None = None
    proofs: list[str] = field(default_factory=list)
    uncovered: list[str] = field(default_factory=list)  # what its logic check did not cover
    left_out: dict[str, str] = field(default_factory=dict)  # by group: why it did not run in a user's trainer
    log: str | None = None  # relative to the output folder
    log_tail: str | None = None  # of a failed cell: its error, and nothing else of the log

    @property
    def competes(self) -> bool:
        return "baseline" in self.roles or "candidate" in self.roles

    def exceeds(self, limit_gb: float | None) -> bool:
        return self.status == "oom" or bool(limit_gb and (self.peak_memory_gb or 0) > limit_gb)

    @property
    def is_control_that_passed(self) -> bool:
        return "control" in self.roles and (self.verdict, self.logic) == ("equivalent", "passed")


@dataclass
class SearchStep:
    """One change on a search's path from the baseline to the winner."""

    change: str
    tokens_per_s: float
    gain: float


@dataclass
class Estimate:
    """A tuned command's whole run, as written and with the winner. Hours are of the clock, start-up included."""

    tokens: int | None = None
    baseline_hours: float | None = None
    winner_hours: float | None = None
    baseline_cost: float | None = None
    winner_cost: float | None = None
    steps: int | None = None
    gpus: int | None = None
    baseline_startup_s: float | None = None
    winner_startup_s: float | None = None
    baseline_step_s: float | None = None
    winner_step_s: float | None = None
    loader_step_s: float | None = None  # that the data loader needs for a step's batches
    loader_bound: bool = False  # that is longer than the winner needs for the step
    tuning_hours: float | None = None  # of one GPU
    pays_back_after_steps: int | None = None  # the winner has then saved the GPU time that tuning took


@dataclass
class WorkloadReport:
    id: str
    name: str
    baseline: str
    winner: str | None
    speedup: float | None
    memory_limit_gb: float | None
    machine: Machine
    notes: list[str]
    warnings: list[str]
    cells: list[CellReport]  # ranked
    awaiting_rematch: list[str] = field(default_factory=list)  # the cells that still need re-timing
    blind: bool = False  # a control passed, so the check cannot be trusted
    unit: str = "tokens"
    flags: str | None = None  # the winner as flags for the user's own script
    way: list[SearchStep] = field(default_factory=list)  # the search path
    pays_off_after_tokens: float | None = None  # for a winner that is slower to start than the baseline
    estimate: Estimate = field(default_factory=Estimate)
    command: list[str] = field(default_factory=list)  # the user's own, if that was tuned
    longest_that_fits: int | None = None  # if no setup fits: the tokens of an example with which the leanest would
    lower_precisions: dict[str, float] = field(default_factory=dict)  # for an fp32 script: their speed, to the winner's
    in_run: bool = False  # its setups were timed on the first steps of a real run
    estimated_speedup: float | None = None  # if that run did not time the script as it is written
    unfinished: Unfinished | None = None  # why cells that might have won have not run

    def cell(self, cell_id: str) -> CellReport:
        return next(cell for cell in self.cells if cell.id == cell_id)


@dataclass(kw_only=True)
class Report:
    format: int = FORMAT
    command: list[str]
    check: Check
    select: Select
    workloads: list[WorkloadReport]

    # Set by `sweeper.sweep`. It is no field, since nothing in a folder may name the folder.
    folder = cast(Path | None, None)


@dataclass(kw_only=True)
class Winner:
    """The content of winner.yaml."""

    format: int = FORMAT
    cell: str
    overrides: list[str]
    tokens_per_s: float | None
    speedup: float | None
    peak_memory_gb: float | None
    device: str | None
    device_kind: DeviceKind
    lengths: Lengths
    setup: Setup
    workload: Workload
    sources: dict[str, str] = field(default_factory=dict)  # the user's code that was checked: path -> digest
    script: Script | None = None  # if a user's command was tuned
    left_out: dict[str, str] = field(default_factory=dict)  # by group: why it did not run in that command's trainer
    check: Check = field(default_factory=Check)  # the thresholds that it was judged by, which the start-up check takes
    versions: dict[str, str] = field(default_factory=dict)  # of the libraries that it was measured with
    memory_limit_gb: float | None = None  # that the user has set
    unfinished: bool = False  # it is only the best of an unfinished sweep

    @classmethod
    def unmeasured(cls, choice: Choice, check: Check, memory_limit_gb: float | None = None) -> Self:
        """A setup in the form of a winner, of no workload."""
        return cls(
            cell="",
            overrides=choice.overrides,
            tokens_per_s=None,
            speedup=None,
            peak_memory_gb=None,
            device=None,
            device_kind=DeviceKind.auto,
            lengths=Lengths(0, 0),
            setup=choice.setup,
            workload=Workload(),
            check=check,
            memory_limit_gb=memory_limit_gb,
        )

    @property
    def as_written(self) -> bool:
        """Whether no setup beat the tuned command itself."""
        return self.setup.trainer.kind is TrainerKind.script

    @property
    def asks_for_precision(self) -> bool:
        """Whether its precision was chosen. If it is only that of the tuned script, a script keeps its present one."""
        precision = replace(self.setup.precision, copies=True)
        return bool(precision.dtype) and (not self.script or precision != self.script.precision)

    @property
    def measured_with_own_step(self) -> bool:
        """Whether its memory was measured on a trainer's own batches, and not on a rebatched step."""
        return "budget" in self.left_out or bool(self.script and self.script.own_step)


@dataclass
class Difference:
    what: str
    before: str | None
    after: str | None


@dataclass
class CellChange:
    label: str
    before: CellReport | None
    after: CellReport | None
    speed_ratio: float | None = None  # after over before
    speed_interval: tuple[float, float] | None = None
    memory_ratio: float | None = None
    grad_distance: float | None = None  # relative; only where weights and examples agree
    grad_limit: float | None = None  # the most that rounding explains; only where weights and examples agree
    regression: str | None = None
    crowded: bool = False  # there was CPU contention during either timing


@dataclass
class WorkloadChange:
    name: str
    differences: list[Difference]
    winner_before: str | None  # the winners' overrides
    winner_after: str | None
    winner_changed: bool
    cells: list[CellChange]


@dataclass
class SweepChange:
    before: str  # the folders
    after: str
    workloads: list[WorkloadChange] = field(default_factory=list)
    unmatched: list[str] = field(default_factory=list)  # workloads that only one of them has


@dataclass
class Comparison:
    threshold: float | None
    regressed: bool
    sweeps: list[SweepChange]
    speed_only: bool = False
    format: int = FORMAT

"""The judged sweep: the content of report.json, from which every other view is made."""

from dataclasses import dataclass, field
from typing import Literal

from sweeper.records.config import Check, Select, Setup, Workload
from sweeper.records.machine import Machine
from sweeper.records.manifest import FORMAT, Role
from sweeper.records.results import Fingerprints, Status

Verdict = Literal["equivalent", "different", "unchecked"]
Logic = Literal["passed", "failed", "not_run"]


@dataclass
class Errors:
    """Relative to the reference."""

    loss: float
    token_loss: float
    grad: float
    cosine: float
    worst_tensor: str
    worst_tensor_error: float
    by_layer: dict[str, float]  # of each layer's whole gradient; "other" is the tensors outside any layer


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
    tokens_per_s: float | None = None
    first_pass_tokens_per_s: float | None = None
    padding: float | None = None
    speedup: float | None = None
    speedup_interval: tuple[float, float] | None = None
    peak_memory_gb: float | None = None
    reserved_memory_gb: float | None = None
    errors: Errors | None = None
    seconds: Seconds = field(default_factory=Seconds)
    device: str | None = None
    fingerprints: Fingerprints | None = None
    proofs: list[str] = field(default_factory=list)
    uncovered: list[str] = field(default_factory=list)
    log: str | None = None  # relative to the output folder
    log_tail: str | None = None

    @property
    def competes(self) -> bool:
        return "baseline" in self.roles or "candidate" in self.roles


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

    def cell(self, cell_id: str) -> CellReport:
        return next(cell for cell in self.cells if cell.id == cell_id)


@dataclass(kw_only=True)
class Report:
    format: int = FORMAT
    command: list[str]
    check: Check
    select: Select
    workloads: list[WorkloadReport]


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
    setup: Setup
    workload: Workload

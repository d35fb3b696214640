"""Two sweeps side by side: what `compare --json` prints."""

from dataclasses import dataclass, field

from sweeper.records.manifest import FORMAT
from sweeper.records.report import CellReport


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
    regression: str | None = None
    crowded: bool = False  # other work took the cores during either timing


@dataclass
class WorkloadChange:
    name: str
    differences: list[Difference]
    winner_before: str | None  # their overrides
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
    format: int = FORMAT

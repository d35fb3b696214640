"""The whole config, with the keys from which experiments are made."""

from dataclasses import dataclass, field

from sweeper.config.numbers import Positive
from sweeper.config.settings import Settings
from sweeper.config.workload import Workload
from sweeper.records.config.setup import SETUP_GROUPS, Setup


@dataclass
class Condition:
    equivalent: str  # the name of an earlier setup
    peak_under_gb: Positive | None = None


@dataclass
class NamedSetup:
    use: list[str] = field(default_factory=list)
    when: Condition | None = None


@dataclass
class Search:
    """Each move is tried on the leader so far. Its forms are a few overrides each; the first that works counts."""

    moves: list[list[str]] = field(default_factory=list)
    budgets: list[str] = field(default_factory=list)  # what the move `memory` chooses among
    minutes: Positive | None = None  # of cells' work, after which no more are started


@dataclass
class Config(Settings, Setup, Workload):
    baseline: dict[str, str | None] = field(default_factory=lambda: dict.fromkeys(SETUP_GROUPS))
    setups: dict[str, NamedSetup] = field(default_factory=dict)
    controls: dict[str, NamedSetup] = field(default_factory=dict)  # cells that must be rejected
    search: Search = field(default_factory=Search)
    on_cpu: list[str] = field(default_factory=list)  # overrides of the workload that scale it down for a CPU

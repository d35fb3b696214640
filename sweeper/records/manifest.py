"""What a sweep was asked to do, and the cells planned for it: the content of sweep.json."""

import re
from dataclasses import dataclass, field
from typing import Literal

from sweeper.config.settings import DeviceKind, Settings, Timing
from sweeper.config.workload import Workload
from sweeper.records.config.root import Condition
from sweeper.records.config.setup import Setup
from sweeper.records.machine import Machine

FORMAT = 1
REPEAT = "-again"  # ends the id of a deterministic cell's second run

Role = Literal["reference", "yardstick", "baseline", "candidate", "twin", "control", "rematch", "repeat"]


def group_of(override: str) -> str:
    """`kernels`, for kernels=liger and +kernels.patch=fn alike."""
    return re.split(r"[.=]", override.lstrip("+~"))[0]


@dataclass
class Choice:
    """A setup, with the words that select it on a command line."""

    setup: Setup
    options: dict[str, str]
    tweaks: list[str] = field(default_factory=list)  # overrides of single keys, such as kernels.patch=...
    name: str | None = None
    when: Condition | None = None
    point: int = 0  # of the grid: a condition speaks of the named setup at the same point

    @property
    def overrides(self) -> list[str]:
        return [f"{group}={option}" for group, option in self.options.items()] + self.tweaks


@dataclass
class Move:
    """A change to some groups of a setup. `choice` holds the options that they take."""

    groups: list[str]
    choice: Choice


@dataclass
class SearchSpace:
    moves: list[list[Move] | Literal["memory"]]  # in order, each in its forms
    budgets: list[Move]  # ascending
    minutes: float | None


@dataclass
class Request:
    """One workload and the setups to try on it, as composed: nothing is known yet of model or device."""

    workload: Workload
    overrides: list[str]
    baseline: Choice
    candidates: list[Choice]
    search: SearchSpace | None = None
    controls: list[Choice] = field(default_factory=list)
    control_of: str | None = None  # it has only controls, which are listed with the workload of this name
    on_cpu: Workload | None = None  # what to train in its place on a CPU


@dataclass
class ModelFacts:
    """Of a user's own task, only the stamp and the last two are known."""

    stamp: str  # changes when the weights, the config or the task's code do
    folder: str | None = None  # where the weights are; none when they are seeded
    parameters: int = 0
    layers: int = 0
    hidden: int = 0
    vocabulary: int = 0
    context: int | None = None
    takes_sdpa: bool = True
    linear_attention: bool = False
    experts: bool = False
    autograd: bool = True
    unit: str = "tokens"


@dataclass
class Lengths:
    """Of the examples."""

    mean: float
    longest: int


@dataclass
class Prepared:
    """A workload whose model is fetched, whose data is tokenised, and whose defaults are filled in."""

    id: str  # changes with anything that makes an earlier result stale
    workload: Workload
    model: ModelFacts
    machine: Machine
    examples: str  # their fingerprint
    lengths: Lengths
    notes: list[str]
    preview: list[str] = field(default_factory=list)  # of the data, for a dry run


@dataclass
class Cell:
    id: str
    roles: list[Role]
    choice: Choice
    timing: Timing | None  # none for a cell that only computes the checked step
    after: str | None = None  # the cell that its choice's condition speaks of
    parent: str | None = None  # the cell that a search moved on from
    give_up_s: float | None = None  # a search stops the cell if its first step takes longer
    contenders: list[str] = field(default_factory=list)  # the cells that a rematch times again
    park: bool = False  # they do not fit on the GPU together, so each waits for its turn in the host's memory
    host_gb: float = 0  # what they hold of that together, for each device

    @property
    def competes(self) -> bool:
        return "baseline" in self.roles or "candidate" in self.roles

    @property
    def is_judged(self) -> bool:
        """Whether it is held against the reference."""
        return not {"reference", "rematch", "repeat"} & set(self.roles)

    @property
    def processes(self) -> int:
        return self.choice.setup.parallel.processes


@dataclass
class Study:
    """One workload's cells, the reference first. Later stages append to them."""

    request: Request
    prepared: Prepared
    cells: list[Cell]

    @property
    def name(self) -> str:
        return " ".join(self.request.overrides)

    def find(self, role: Role) -> Cell | None:
        return next((cell for cell in self.cells if role in cell.roles), None)


@dataclass
class Manifest:
    command: list[str]
    cwd: str  # the user's modules are imported from here
    settings: Settings
    studies: list[Study]
    format: int = FORMAT

    @property
    def cells(self) -> list[Cell]:
        return [cell for study in self.studies for cell in study.cells]


@dataclass
class Cluster:
    kind: DeviceKind
    placement: str  # changes with the nodes or the environment that jobs ask for


@dataclass
class Order:
    """What the driver asks of the process that prepares workloads."""

    requests: list[Request]
    settings: Settings
    cwd: str
    presets: list[str]  # of models, for the message when a name is not found
    dry_run: bool  # fetch no weights
    cluster: Cluster | None = None  # where the cells will run, if not here


@dataclass
class Job:
    """All that a worker needs to measure one cell: the content of its config.yaml."""

    cell: Cell
    prepared: Prepared
    cwd: str
    reference: str  # its cell's id
    attempt: int = 1

"""What a sweep was asked to do, and the cells planned for it: the content of sweep.json."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, Self

from sweeper.config import Check, DeviceKind, Files, Select, Settings, Timing, Workload
from sweeper.records import files
from sweeper.records.choice import Choice, Move, Prepared
from sweeper.redaction import Vault

FORMAT = 1  # of reports and winners
FOLDER_FORMAT = 2  # of sweep.json and the cells' configs; `migrate` reads format 1
REPEAT = "-again"  # ends the id of a deterministic cell's second run

Role = Literal[
    "reference",
    "yardstick",
    "baseline",
    "candidate",
    "twin",
    "control",
    "rematch",
    "repeat",
    "survey",
    "sizing",
    "preview",
]


@dataclass
class SearchSpace:
    moves: list[list[Move] | Literal["memory"]]  # in order; each move lists its fallbacks
    budgets: list[Move]  # ascending
    minutes: float | None
    savers: list[list[Move]] = field(default_factory=list)  # moves that only save memory, the cheapest first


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

    @property
    def choices(self) -> list[Choice]:
        """Every choice that it names, the search's moves included."""
        moves = [move for forms in (self.search.moves if self.search else []) if forms != "memory" for move in forms]
        return [self.baseline, *self.candidates, *self.controls, *(move.choice for move in moves)]

    def hide_secrets(self, vault: Vault) -> None:
        self.workload = files.mapped(self.workload, vault.hide)
        self.on_cpu = self.on_cpu and files.mapped(self.on_cpu, vault.hide)
        self.overrides = vault.hide(self.overrides)
        self.control_of = vault.hide(self.control_of)


@dataclass
class Cell:
    id: str
    roles: list[Role]
    choice: Choice
    timing: Timing | None  # none for a cell that only computes the checked step
    after: str | None = None  # the cell that its choice's condition speaks of
    parent: str | None = None  # the cell that a search moved on from
    give_up_s: float | None = None  # a search stops the cell if its first step takes longer
    contenders: list[str] = field(default_factory=list)  # the cells that a re-timing job times
    park: bool = False  # they do not fit on the GPU together, so each is offloaded to the host between its turns
    host_gb: float = 0  # the host memory that they need together, per device
    ranks: int = 1  # that a user's command starts and needs, if it shards its model
    limit_gb: float | None = None  # a sizing job lengthens an example until it needs more than this

    @property
    def competes(self) -> bool:
        return "baseline" in self.roles or "candidate" in self.roles

    @property
    def is_judged(self) -> bool:
        """Whether it is compared with the reference."""
        return not {"reference", "rematch", "repeat", "sizing", "preview"} & set(self.roles)

    @property
    def processes(self) -> int:
        return max(self.ranks, self.choice.setup.parallel.processes)


@dataclass
class InRun:
    """What a run that tuned itself has decided."""

    leader: str  # its cell's id
    settled: bool
    estimated_gain: float | None  # unless the script was timed as it is written
    lower_precisions: dict[str, float]  # their estimated gains


@dataclass
class Study:
    """One workload's cells, the reference first. Later stages append to them."""

    request: Request
    prepared: Prepared
    cells: list[Cell]
    in_run: InRun | None = None  # if its setups were timed in a real run. It then has no reference.

    @property
    def name(self) -> str:
        return " ".join(self.request.overrides)

    @property
    def defaults(self) -> Choice:
        """The baseline's options. A user's command has none, so changes to it are counted from our plain ones."""
        return self.request.baseline.resolved(self.prepared)

    @property
    def is_search(self) -> bool:
        return bool(self.request.search and not self.request.control_of)

    @property
    def yardstick(self) -> Cell | None:
        """A script's baseline may serve as it. If that fails, a later cell takes its place."""
        return next((cell for cell in reversed(self.cells) if "yardstick" in cell.roles), None)

    def add(self, cells: list[Cell]) -> list[Cell]:
        """Append those that are new, and return them."""
        known = {cell.id for cell in self.cells}
        new = [cell for cell in cells if cell.id not in known]
        self.cells += new
        return new

    def find(self, role: Role) -> Cell | None:
        return next((cell for cell in self.cells if role in cell.roles), None)


@dataclass
class Manifest:
    command: list[str]
    cwd: str  # the user's modules are imported from here
    settings: Settings
    studies: list[Study]
    format: int = FOLDER_FORMAT
    hides_secrets: bool = False  # it has placeholders for them; an older folder has the secrets themselves

    def hide_secrets(self, vault: Vault) -> None:
        if self.hides_secrets:
            return
        self.command = vault.hide(self.command)
        self.settings = files.mapped(self.settings, vault.hide)
        for study in self.studies:
            study.request.hide_secrets(vault)
            study.prepared.workload = files.mapped(study.prepared.workload, vault.hide)
        self.hides_secrets = True

    @property
    def is_of_run(self) -> bool:
        return bool(self.studies[0].in_run)

    @property
    def began(self) -> datetime | None:
        return self.studies[0].prepared.began

    @property
    def cells(self) -> list[Cell]:
        return [cell for study in self.studies for cell in study.cells]


@dataclass
class Rule:
    """The settings that `sweeper report` can change: the content of rule.json."""

    check: Check
    select: Select
    price_per_gpu_hour: float | None = None

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(settings.check, settings.select, settings.price_per_gpu_hour)


@dataclass
class Cluster:
    kind: DeviceKind
    placement: str  # changes with the nodes or the environment that jobs ask for


@dataclass
class PrepareRequest:
    """What the driver asks of the process that prepares workloads."""

    requests: list[Request]
    settings: Settings
    cwd: str
    presets: list[str]  # of models, for the message when a name is not found
    dry_run: bool  # fetch no weights
    cluster: Cluster | None = None  # where the cells will run, if not here
    surveyed: list[Prepared] = field(default_factory=list)  # complete but for the answers of the user's own options
    began: datetime = field(default_factory=datetime.now)  # when the sweep did: the time that chat templates print


@dataclass
class Job:
    """All that a worker needs to measure one cell: the content of its config.yaml."""

    cell: Cell
    prepared: Prepared
    cwd: str
    reference: str  # its cell's id
    attempt: int = 1
    check: Check = field(default_factory=Check)  # for the start-up check of a user's trainer
    files: Files = field(default_factory=Files)
    goes_on: bool = False  # its worker then measures the search's next cells, for as long as it can

    def leaves_process_usable(self, status: str) -> bool:
        """Whether another cell may follow one that ended so. A crash, and the compiler, leave state behind."""
        return status != "crashed" and not self.cell.choice.setup.compiled


def migrate(node: Any) -> Any:
    """Upgrade the content of a sweep.json or a cell's config.yaml from format 1, which split a choice's overrides."""
    if isinstance(node, list):
        return list(map(migrate, node))
    if not isinstance(node, dict):
        return node
    if isinstance(node.get("options"), dict) and isinstance(node.get("tweaks"), list) and "setup" in node:
        return node | {"overrides": [f"{group}={name}" for group, name in node["options"].items()] + node["tweaks"]}
    return {key: migrate(value) for key, value in node.items()}

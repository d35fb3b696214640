"""What holds for a whole sweep."""

from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Annotated, Any

from msgspec import Meta

from sweeper.config.numbers import Count, NonNegative, Positive, Share, Whole


class LogicScope(StrEnum):
    winner = auto()
    all = auto()


@dataclass
class Check:
    """The thresholds of equivalence. docs/equivalence.md gives the reason for each."""

    logic: LogicScope = LogicScope.winner
    logic_tolerance: Positive = 3e-4
    factor: Positive = 1.5
    grad_slack: NonNegative = 1e-3
    token_loss_slack: NonNegative = 1e-4
    tensor_factor: Positive = 6.0
    gross_loss: Positive = 0.02
    later_factor: Positive = 2.0
    tensor_floor: Positive = 1e-2
    logic_floor: Positive = 1e-3
    update_tolerance: Positive = 0.05
    loss_drift: Positive = 0.02
    stand_in_tolerance: Positive = 0.03
    min_cosine: Share | None = None  # if set, the rounding check is this alone
    exclude: list[str] = field(default_factory=list)  # patterns of tensors' names, such as *embed*


@dataclass
class Select:
    memory_gb: Positive | None = None  # null: 90% of the device
    min_gain: NonNegative = 0.03


@dataclass
class Timing:
    steps: Count | None = None  # in a pass; null: 4 on a GPU, 2 on a CPU
    passes: Annotated[int, Meta(ge=2)] = 2  # after the warm-up; two are the fewest that show the noise
    seconds: NonNegative = 2.0  # quick cells make more passes, to fill this time
    rematch_seconds: NonNegative = 120.0  # at most, for each heat of a rematch; 0 leaves that out
    heats: Count = 8  # at most

    @property
    def extent(self) -> tuple[int, float]:
        """Results are reused only under the same. The steps are part of the workload's id."""
        return self.passes, self.seconds


class LauncherKind(StrEnum):
    local = auto()
    slurm = auto()


@dataclass
class Launcher:
    kind: LauncherKind = LauncherKind.local
    timeout_s: Positive = 3600
    retries: Whole = 2  # of a cell that was preempted or lost, or a search's move that was crowded
    # The rest is for SLURM.
    detach: bool = False
    partition: str | None = None
    follow_up_partition: str | None = None  # for a detached sweep's small jobs without a GPU; null: `partition`
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    gres: str | None = None  # null, with gpus_per_node null too: gpu:1, unless device=cpu
    gpus_per_node: Whole | None = None
    cpus: Count = 4
    mem_gb: Positive | None = None  # null: the cluster's default
    time_min: Count | None = None  # null: a little over timeout_s
    parallelism: Count = 64  # cells at once
    setup: list[str] = field(default_factory=list)  # shell lines that each job runs first
    sbatch: dict[str, Any] = field(default_factory=dict)  # any other option, without its dashes


class DeviceKind(StrEnum):
    auto = "auto"
    cuda = "cuda"
    cpu = "cpu"


@dataclass
class Flag:
    """One flag of a user's own training script."""

    key: str | None = None  # of the setup, for its value; without one, or for a switch or a list, it stands alone
    when: str | None = None  # an option that the winner must have, such as checkpointing=above
    default: Any = None  # the script's own, at which the flag is left out


@dataclass
class Settings:
    """What holds for a whole sweep, and so cannot be swept."""

    device: DeviceKind = DeviceKind.auto
    check: Check = field(default_factory=Check)
    select: Select = field(default_factory=Select)
    timing: Timing = field(default_factory=Timing)
    launcher: Launcher = field(default_factory=Launcher)
    memory_cap_gb: Positive | None = None  # makes a GPU act as a smaller one
    flags: dict[str, Flag] = field(default_factory=dict)
    max_cells: Count = 256

"""The settings that apply to a whole sweep."""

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
    stand_in_tolerance: Positive = 0.03  # for a kernel against its fp32 reference implementation
    min_cosine: Share | None = None  # if set, it replaces the rounding check
    exclude: list[str] = field(default_factory=list)  # patterns of tensors' names, such as *embed*


@dataclass
class Select:
    memory_gb: Positive | None = None  # null: 90% of the device
    min_gain: NonNegative = 0.03


@dataclass
class Timing:
    steps: Count | None = None  # per pass; null: 4 on a GPU, 2 on a CPU
    passes: Annotated[int, Meta(ge=2)] = 2  # after the warm-up; two are the fewest that show the noise
    seconds: NonNegative = 2.0  # quick cells make more passes, to fill this time
    rematch_seconds: NonNegative = 120.0  # the time limit per interleaved re-timing job; 0 turns re-timing off
    heats: Count = 8  # the maximum number of re-timing jobs

    @property
    def extent(self) -> tuple[int, float]:
        """The settings that must match for a result to be reused. `steps` is already in the workload's id."""
        return self.passes, self.seconds


class LauncherKind(StrEnum):
    local = auto()
    slurm = auto()


@dataclass
class Launcher:
    kind: LauncherKind = LauncherKind.local
    timeout_s: Positive = 3600
    retries: Whole = 2  # for a preempted or lost cell, or a search's cell that met CPU contention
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

    key: str | None = None  # the setup key that gives its value; with no key, a bool or a list, a bare flag
    when: str | None = None  # an option that the winner must have, such as checkpointing=above
    default: Any = None  # the script's own default, at which the flag is left out


@dataclass
class Settings:
    """The settings that apply to a whole sweep, and so cannot be swept."""

    device: DeviceKind = DeviceKind.auto
    check: Check = field(default_factory=Check)
    select: Select = field(default_factory=Select)
    timing: Timing = field(default_factory=Timing)
    launcher: Launcher = field(default_factory=Launcher)
    memory_cap_gb: Positive | None = None  # makes a GPU act as a smaller one
    flags: dict[str, Flag] = field(default_factory=dict)
    max_cells: Count = 256

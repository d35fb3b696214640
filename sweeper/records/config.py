"""The schema that Hydra composes: a workload, a setup, and the settings of the sweep around them."""

from dataclasses import dataclass, field, fields, is_dataclass
from enum import StrEnum, auto
from typing import Annotated, Any

from msgspec import Meta

Count = Annotated[int, Meta(gt=0)]
Whole = Annotated[int, Meta(ge=0)]
Positive = Annotated[float, Meta(gt=0)]
NonNegative = Annotated[float, Meta(ge=0)]
Share = Annotated[float, Meta(ge=0, lt=1)]


@dataclass
class Model:
    path: str | None = None  # a Hub id or a folder
    revision: str | None = None
    trust_remote_code: bool = False
    shape: dict[str, Any] = field(default_factory=dict)  # with no path: a transformers config, to be seeded


@dataclass
class Data:
    path: str | None = None
    lengths: str | None = None  # with no path: a CSV of `tokens,labelled_last`, to be filled with synthetic ids
    max_length: Count | None = None  # null: the model's context
    columns: dict[str, str] = field(default_factory=dict)  # ours -> the file's, such as {prompt: question}
    subset: str | None = None  # of a Hub data set
    split: str = "train"


class AdapterKind(StrEnum):
    lora = auto()
    full = auto()


@dataclass
class Adapter:
    kind: AdapterKind = AdapterKind.lora
    rank: Count = 32
    alpha: Positive = 64
    dropout: Share = 0.0
    targets: list[str] = field(default_factory=list)  # empty: every linear layer but the head


class OptimizerKind(StrEnum):
    adamw = auto()
    muon = auto()  # for the layers' matrices, with AdamW for the other tensors


@dataclass
class Optimizer:
    kind: OptimizerKind = OptimizerKind.adamw
    _target_: str | None = None  # a class to use in place of `kind`
    args: dict[str, Any] = field(default_factory=dict)  # further keywords for it
    lr: Positive = 1e-5
    weight_decay: NonNegative = 0.0
    clip: Positive = 1.0


@dataclass
class Workload:
    """What is trained. Each workload has its own reference and its own winner."""

    model: Model = field(default_factory=Model)
    data: Data = field(default_factory=Data)
    adapter: Adapter = field(default_factory=Adapter)
    optimizer: Optimizer = field(default_factory=Optimizer)
    # A user's own Task and its keywords, in place of model, data and adapter.
    task: dict[str, Any] = field(default_factory=lambda: {"_target_": None})
    opened_std: Positive = 0.002  # trainable tensors that start at zero get noise of this size
    step_tokens: Count | None = None  # null: 32,768 on a GPU, 1,024 on a CPU
    seed: Whole = 0
    shrink: Count = 1  # for smoke tests: divides the token counts given, and cuts seeded shapes to 4 layers

    @property
    def own_task(self) -> str | None:
        return self.task.get("_target_")


class Dtype(StrEnum):
    fp32 = auto()
    bf16 = auto()
    fp16 = auto()


@dataclass
class Precision:
    dtype: Dtype | None = None  # of frozen weights and of autocast
    pure: bool = False  # trainable weights take that dtype too, and autocast is off
    tf32: bool = False
    fp8: bool = False  # the layers' matrix products, through torchao

    @property
    def exact(self) -> bool:
        return self.dtype is Dtype.fp32 and not self.tf32


class LigerKernel(StrEnum):
    rms_norm = auto()
    swiglu = auto()
    rope = auto()
    cross_entropy = auto()  # inside the fused loss


@dataclass
class Kernels:
    liger: list[LigerKernel] = field(default_factory=list)
    fla: bool | None = None  # null: on for a linear-attention model on a GPU, where fla is installed
    patch: str | None = None


class CheckpointMode(StrEnum):
    full = auto()
    none = auto()
    above = auto()
    partial = auto()
    selective = auto()


@dataclass
class Checkpointing:
    mode: CheckpointMode = CheckpointMode.full
    threshold: Count | None = None  # tokens in a micro-batch; null: the budget


@dataclass
class Budget:
    tokens: Count | None = None  # in a micro-batch, padding included


class Backend(StrEnum):
    sdpa = auto()
    eager = auto()
    flash = auto()
    cudnn = auto()
    flex = auto()
    flash2 = auto()  # the flash-attn packages
    flash3 = auto()


@dataclass
class Attention:
    backend: Backend | None = None


class Layout(StrEnum):
    padded = auto()
    packed = auto()
    fixed = auto()  # so many examples a batch, with a mask: what other trainers' arguments can say


@dataclass
class Batching:
    layout: Layout = Layout.padded
    size: Count = 8  # for `fixed`


class CompileMode(StrEnum):
    none = auto()
    layers = auto()
    autotune = auto()


@dataclass
class Compile:
    mode: CompileMode = CompileMode.none


class LoraPath(StrEnum):
    peft = auto()
    uncast = auto()  # PEFT's, without its cast of each input to fp32
    fused = auto()  # and the adapter's product is added inside the frozen layer's


@dataclass
class Fusion:
    loss: bool = False
    optimizer: bool = False
    lora: LoraPath = LoraPath.peft


class Strategy(StrEnum):
    none = auto()
    ddp = auto()
    zero = auto()  # DDP, with the optimizer's state shared out


@dataclass
class Parallel:
    strategy: Strategy = Strategy.none
    processes: Count = 1  # one GPU each


class TrainerKind(StrEnum):
    loop = auto()  # sweeper's own
    stock = auto()  # transformers' Trainer
    sft = auto()  # TRL's SFTTrainer


@dataclass
class Trainer:
    kind: TrainerKind = TrainerKind.loop


@dataclass
class Setup:
    """How it is trained. A setup must not change the maths."""

    precision: Precision = field(default_factory=Precision)
    kernels: Kernels = field(default_factory=Kernels)
    checkpointing: Checkpointing = field(default_factory=Checkpointing)
    budget: Budget = field(default_factory=Budget)
    attention: Attention = field(default_factory=Attention)
    batching: Batching = field(default_factory=Batching)
    compile: Compile = field(default_factory=Compile)
    fusion: Fusion = field(default_factory=Fusion)
    parallel: Parallel = field(default_factory=Parallel)
    trainer: Trainer = field(default_factory=Trainer)
    deterministic: bool = False
    knobs: dict[str, Any] = field(default_factory=dict)  # keywords of a user's Task that must not change its maths

    @property
    def packed(self) -> bool:
        return self.batching.layout is Layout.packed

    @property
    def fuses_loss(self) -> bool:
        return self.fusion.loss or LigerKernel.cross_entropy in self.kernels.liger

    @property
    def compiled(self) -> bool:
        return self.compile.mode is not CompileMode.none

    @property
    def budget_tokens(self) -> int:
        assert self.budget.tokens, "planning fills in the budget"
        return self.budget.tokens

    @property
    def threshold_tokens(self) -> int:
        return self.checkpointing.threshold or self.budget_tokens


WORKLOAD_KEYS = tuple(f.name for f in fields(Workload))
SETUP_KEYS = tuple(f.name for f in fields(Setup))
SETUP_GROUPS = tuple(f.name for f in fields(Setup) if is_dataclass(f.type))  # those with options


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
    rematch_seconds: NonNegative = 120.0  # at most, for timing close leaders again; 0 leaves that out


class LauncherKind(StrEnum):
    local = auto()
    slurm = auto()


@dataclass
class Launcher:
    kind: LauncherKind = LauncherKind.local
    timeout_s: Positive = 3600
    retries: Whole = 2  # of a cell that was preempted or lost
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
    """Each move is tried on the leader so far. It lists alternatives, and each of those is a few overrides."""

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

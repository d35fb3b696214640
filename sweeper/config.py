"""The typed config of a workload and of a sweep, and the facts known about the model and the machine."""

from dataclasses import dataclass, field, fields
from enum import StrEnum, auto
from typing import Annotated, Any

from msgspec import Meta

from sweeper.guard import GuardKind

# Numbers whose range is validated when a config is read.
Count = Annotated[int, Meta(gt=0)]
Whole = Annotated[int, Meta(ge=0)]
Positive = Annotated[float, Meta(gt=0)]
NonNegative = Annotated[float, Meta(ge=0)]
Share = Annotated[float, Meta(ge=0, lt=1)]

NF4_BYTES = 0.5 + 4 / 64  # per value, with an fp32 scale for each block
# Values per token, in units of the hidden size: those that a layer keeps, and the most that it needs while it runs.
# A Qwen3 layer with LoRA keeps 34 in plain transformers, and 20 with Liger's kernels.
KEPT_WIDTHS = 34
LAYER_WIDTHS = 100

AdapterKind = StrEnum("AdapterKind", "lora full")
QuantizationKind = StrEnum("QuantizationKind", "none nf4 fp4")
LogicScope = StrEnum("LogicScope", "winner all")
LauncherKind = StrEnum("LauncherKind", "local slurm")
TrackerKind = StrEnum("TrackerKind", "none mlflow wandb")
DeviceKind = StrEnum("DeviceKind", "auto cuda cpu")

# The values that a layer with LoRA keeps of a token: so many of the hidden size, and so many of the MLP's width.
KEPT_WITH_LORA = {"plain": (19, 4), "Liger": (11, 3), "ours": (11, 2), "wide adapters": (25, 5)}
STEP_TOKENS = {DeviceKind.cuda: 32_768, DeviceKind.cpu: 1_024}
TIMED_STEPS = {DeviceKind.cuda: 4, DeviceKind.cpu: 2}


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


@dataclass
class Adapter:
    kind: AdapterKind = AdapterKind.lora
    rank: Count = 32
    alpha: Positive = 64
    dropout: Share = 0.0
    targets: list[str] = field(default_factory=list)  # empty: every linear layer but the head and routers
    path: str | None = None  # a saved PEFT adapter to train on, whose own settings replace those above


@dataclass
class Quantization:
    """The quantisation of the frozen linear layers, through bitsandbytes.

    It changes the model, so it belongs to the workload.
    """

    kind: QuantizationKind = QuantizationKind.none
    double: bool = True  # the blocks' scales are quantised too, as in QLoRA

    @property
    def active(self) -> bool:
        return self.kind is not QuantizationKind.none


class OptimizerKind(StrEnum):
    adamw = auto()
    adamw_8bit = auto()  # bitsandbytes'; embeddings keep fp32 moments, as in Trainer
    paged_adamw_8bit = auto()
    muon = auto()  # for the layers' matrices, with AdamW for the other tensors


@dataclass
class Optimizer:
    kind: OptimizerKind = OptimizerKind.adamw
    _target_: str | None = None  # a class to use in place of `kind`
    args: dict[str, Any] = field(default_factory=dict)  # further keywords for it
    lr: Positive = 1e-5
    weight_decay: NonNegative = 0.0
    clip: Positive = 1.0

    @property
    def in_8_bits(self) -> bool:
        return not self._target_ and self.kind in (OptimizerKind.adamw_8bit, OptimizerKind.paged_adamw_8bit)


@dataclass
class Workload:
    """What is trained. Each workload has its own reference and its own winner."""

    model: Model = field(default_factory=Model)
    data: Data = field(default_factory=Data)
    adapter: Adapter = field(default_factory=Adapter)
    optimizer: Optimizer = field(default_factory=Optimizer)
    # A user's own Task and its keywords, in place of model, data and adapter.
    task: dict[str, Any] = field(default_factory=lambda: {"_target_": None})
    command: list[str] = field(default_factory=list)  # a user's training command, from `sweeper tune`
    opened_std: Positive = 0.002  # trainable tensors that start at zero get noise of this standard deviation
    step_tokens: Count | None = None  # null: 32,768 on a GPU, 1,024 on a CPU
    seed: Whole = 0
    shrink: Count = 1  # for smoke tests: divides the token counts given, and cuts seeded shapes to 4 layers
    quantization: Quantization = field(default_factory=Quantization)

    @property
    def own_task(self) -> str | None:
        return self.task.get("_target_")


WORKLOAD_KEYS = tuple(f.name for f in fields(Workload))


@dataclass
class Check:
    """The thresholds of equivalence. Errors are relative to the reference."""

    logic: LogicScope = LogicScope.winner  # twins for the baseline, for patches, and down the ranking until one passes
    logic_tolerance: Positive = 3e-4  # honest fp32 setups are off by up to 4e-5
    factor: Positive = 1.5  # times the yardstick's error; honest bf16 setups reach 1.2
    grad_slack: NonNegative = 1e-3  # is added to that limit, as is the next for the per-token loss
    token_loss_slack: NonNegative = 1e-4
    tensor_factor: Positive = 6.0  # single tensors vary more than the whole gradient
    gross_loss: Positive = 0.02  # signed errors cancel in the mean loss, so a tight limit would reject honest cells
    later_factor: Positive = 2.0  # on both factors in the later step, which has few distinct tokens
    # A gradient that is next to nothing is measured against these shares of a typical one: in 16 bits, and in fp32.
    tensor_floor: Positive = 1e-2
    logic_floor: Positive = 1e-3
    update_tolerance: Positive = 0.05  # against a plain fp32 optimizer on the cell's own gradient
    loss_drift: Positive = 0.02  # from the baseline's timed losses, beyond an allowance for what has been learnt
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
    nodes: Count = 1  # for a cell of several processes, which are spread evenly over them
    cpus: Count = 4
    mem_gb: Positive | None = None  # null: the cluster's default
    time_min: Count | None = None  # null: a little over timeout_s
    parallelism: Count = 64  # cells at once
    setup: list[str] = field(default_factory=list)  # shell lines that each job runs first
    sbatch: dict[str, Any] = field(default_factory=dict)  # any other option, without its dashes


@dataclass
class Tracker:
    """Where a judged sweep is logged. The server and the credentials come from the tracker's own variables."""

    kind: TrackerKind = TrackerKind.none
    project: str | None = None  # W&B's project or MLflow's experiment; null: their own variable, else "sweeper"
    timeout_s: Positive = 120  # per run


@dataclass
class Files:
    """What a tuned command may do to the user's files."""

    guard: GuardKind = GuardKind.overlay  # the strongest to try
    writable: list[str] = field(default_factory=list)  # paths that cells really change, besides the usual caches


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
    tracker: Tracker = field(default_factory=Tracker)
    files: Files = field(default_factory=Files)
    memory_cap_gb: Positive | None = None  # makes a GPU act as a smaller one
    flags: dict[str, Flag] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)  # variables for the jobs, as from hydra.job.env_set
    shard_reference: bool | None = None  # run it and the yardstick under FSDP; null: if one device cannot hold them
    max_cells: Count = 256
    price_per_gpu_hour: Positive | None = None  # in any currency, for the cost of a tuned command's run


@dataclass
class Machine:
    kind: DeviceKind
    device: str | None = None  # the GPU's or the processor's model; a cluster's login node cannot know it
    memory_gb: float | None = None
    capped: bool = False  # memory_gb is less than the device has
    gpus: list[str] = field(default_factory=list)  # UUIDs of the visible GPUs
    driver: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    commit: str | None = None  # of the repository that the sweep was started in
    before_ampere: bool = False  # the GPU is known to be too old for flash attention
    exclusive: bool = False  # a GPU admits only one process at a time


@dataclass
class ModelFacts:
    """What is known of a model without running it. A user's own task has only `stamp`, `autograd` and `unit`."""

    stamp: str  # changes when the weights, the config or the task's code do
    folder: str | None = None  # where the weights are; none when they are seeded
    parameters: int = 0
    layers: int = 0
    hidden: int = 0
    vocabulary: int = 0
    context: int | None = None
    takes_sdpa: bool = True
    takes_flash: bool = True  # by the sizes of its heads
    linear_attention: bool = False  # of the kind that fla runs: gated delta networks
    convolves: bool = False  # along its tokens, for which transformers takes any kernel package that is installed
    rope_switch: int | None = None  # the length above which RoPE takes other frequencies
    experts: bool = False
    autograd: bool = True
    unit: str = "tokens"
    reads_tokens: bool = True  # it is a transformers model of text
    has_feature_maps: bool = False  # it has 2-D convolutions
    mlp_width: int = 0  # of the values that a token has inside an MLP, or inside all its experts

    def quantized_gb(self, width: int) -> float:
        """The model's size in 4 bits.

        The embedding, the head and any experts are not quantised, and take `width` bytes.
        """
        whole = self.parameters if self.experts else min(self.parameters, 2 * self.vocabulary * self.hidden)
        return (NF4_BYTES * (self.parameters - whole) + width * whole) / 1e9

    def kept_values(self, layers: str) -> int:
        """The values that one token keeps for the backward pass, with no layer checkpointed.

        `layers` is a key of `KEPT_WITH_LORA`.
        """
        of_hidden, of_mlp = KEPT_WITH_LORA[layers]
        return (of_hidden * self.hidden + of_mlp * self.mlp_width) * self.layers

    def fp32_activations_gb(self, tokens: int, kept: int = 0) -> float:
        """A generous estimate for a micro-batch, of which all but `kept` tokens are checkpointed."""
        return 4 * self.hidden * (tokens * (self.layers + LAYER_WIDTHS) + kept * self.layers * KEPT_WIDTHS) / 1e9


@dataclass
class Lengths:
    """The examples' lengths, in tokens."""

    mean: float
    longest: int

"""How it is trained."""

from dataclasses import dataclass, field, fields, is_dataclass
from enum import StrEnum, auto
from typing import Any

from sweeper.config.numbers import Count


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

    @property
    def of_loss_or_lora(self) -> bool:
        return self.loss or self.lora is not LoraPath.peft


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


SETUP_KEYS = tuple(f.name for f in fields(Setup))
SETUP_GROUPS = tuple(f.name for f in fields(Setup) if is_dataclass(f.type))  # those with options

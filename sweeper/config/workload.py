"""What is trained."""

from dataclasses import dataclass, field, fields
from enum import StrEnum, auto
from typing import Any

from sweeper.config.numbers import Count, NonNegative, Positive, Share, Whole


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
    targets: list[str] = field(default_factory=list)  # empty: every linear layer but the head and routers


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


WORKLOAD_KEYS = tuple(f.name for f in fields(Workload))

"""What the search knows of a job before it has timed anything."""

import time
from collections import Counter
from dataclasses import dataclass, field
from importlib.util import find_spec
from statistics import harmonic_mean
from typing import Any

import torch

from sweeper.options.base import Context
from sweeper.options.precision import Precision
from sweeper.shadow import switches
from sweeper.shadow.room import Room

MATRIX_SIZES = {"cuda": 4096, "cpu": 256}


@dataclass
class Blocks:
    """What matters of any module's structure."""

    are_alike: bool  # its layers are copies of one block, which is compiled once
    has_lora: bool
    leaves: int  # the modules without children

    @classmethod
    def of(cls, model: Any, layers: list[Any]) -> "Blocks":
        shapes = Counter(tuple(weight.shape for weight in layer.parameters()) for layer in layers)
        has_lora = any(hasattr(module, "lora_A") for module in model.modules())
        leaves = sum(not module._modules for module in model.modules())
        return cls(len(layers) > 1 and len(shapes) == 1, has_lora, leaves)


@dataclass
class JobFacts:
    context: Context
    room: Room
    pinned: list[str]  # the groups that the user has chosen
    precision: Precision  # the script's own
    checkpoints: bool  # the script does
    compiles: bool  # the script does
    has_dropout: bool
    accumulation: int
    merges: bool  # the trainer's own batches can be computed together
    copies_bytes: int  # of the frozen fp32 weights, in 16 bits
    busy_tokens: int  # the fewest in a micro-batch that keep the device busy
    suits_liger: bool
    flops_per_token: float  # of the matmuls, without attention
    attention_flops: float  # per pair of tokens in an example
    flops_per_s: float  # of a large matmul on this device, in the precision of the search
    script_flops_per_s: float  # the same in the script's own precision
    blocks: Blocks
    generates: bool = False  # its batches, with the model's own `generate`
    lengths: list[int] = field(default_factory=list)  # of the examples so far
    step_tokens: list[int] = field(default_factory=list)  # of the steps so far, and with their padding
    padded_tokens: list[int] = field(default_factory=list)
    prefix_gains: list[float] = field(default_factory=list)  # of the steps so far: see `sizes.prefix_gain`
    script_steps_s: list[float] = field(default_factory=list)  # of its first steps, if those ran as written
    largest_batch: int = 0  # of the trainer's so far, with its padding; 0 if they hold no tokens
    unsplittable: int = 1  # the most tokens so far that a setup cannot divide among micro-batches

    @property
    def is_of_text(self) -> bool:
        """Whether the model is one of transformers' that reads tokens, which most options are for."""
        return self.context.model.reads_tokens and bool(self.context.model.layers)

    @property
    def fills_budget(self) -> bool:
        """Whether a pass through the layers can take the examples of several of the trainer's batches."""
        return self.room.rebatches or self.merges

    @property
    def prefix_gain(self) -> float:
        return harmonic_mean(self.prefix_gains or [1])


def suits_liger(model: Any) -> bool:
    """Whether Liger is installed, and knows the family. It is imported only where it would be used."""
    if not find_spec("liger_kernel"):
        return False
    from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

    return model.config.model_type in MODEL_TYPE_TO_APPLY_LIGER_FN


@torch.no_grad()
def matmul_rate(device: torch.device, precision: Precision) -> float:
    """The rate of a large matmul, in FLOPs per second. It takes a few milliseconds, and draws no random number."""
    size = MATRIX_SIZES[device.type]
    matrix = torch.arange(size * size, device=device).view(size, size).sin().to(precision.torch_dtype)
    seconds = []
    with switches.kept(), torch.autocast(device.type, enabled=False):
        if device.type == "cuda":
            switches.write({"matmul_tf32": precision.tf32})
        for _ in range(3):
            start = time.perf_counter()
            (matrix @ matrix)[0, 0].item()
            seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)

"""One step's loss and gradients, in a form small enough to keep: the content of sketches.safetensors."""

import json
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from sweeper.errors import BadInput

# A sketched distance has a relative error of about 1 / sqrt(2 * BUCKETS), or 1.1%.
BUCKETS = 4093
ARRAYS = "loss", "token_losses", "outputs", "gradients"  # the keys in the file; a variant's start with its name

Vector = NDArray[np.floating]


@dataclass
class Sketches:
    loss: float
    token_losses: Vector
    gradients: dict[str, Vector]  # each of at most BUCKETS values
    sizes: dict[str, int]  # of the tensors sketched
    outputs: Vector = field(default_factory=lambda: np.zeros((0, 0)))  # one row per layer, to locate a fault
    # The same step in other micro-batches, by description.
    variants: dict[str, "Sketches"] = field(default_factory=dict)
    generated: Vector = field(default_factory=lambda: np.zeros(0))  # the logits, if the trainer generates

    def to_bytes(self) -> bytes:
        arrays = self._arrays("")
        if len(self.generated):
            arrays["generated"] = self.generated
        for name, variant in self.variants.items():
            arrays |= variant._arrays(name)
        return safetensors.numpy.save(arrays, metadata={"sizes": json.dumps(self.sizes)})

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with safe_open(path, framework="numpy") as file:
                sizes = json.loads(file.metadata()["sizes"])
                prefixes = [key.removesuffix("gradients") for key in file.keys() if key.endswith("gradients")]  # noqa: SIM118
                steps = {
                    prefix: cls._of(sizes, *(file.get_tensor(prefix + key) for key in ARRAYS)) for prefix in prefixes
                }
                generated = file.get_tensor("generated") if "generated" in file.keys() else np.zeros(0)  # noqa: SIM118
            return replace(steps.pop(""), variants={**steps}, generated=generated)
        except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
            raise BadInput(f"{path} is missing or damaged: {error}") from error

    def _arrays(self, prefix: str) -> dict[str, Vector]:
        # One array for all tensors: a thousand cells of five hundred tensors are then quick to read.
        flat = np.concatenate([self.gradients[name] for name in self.sizes], dtype=np.float32)
        arrays = np.array([self.loss]), self.token_losses, self.outputs, flat
        return {prefix + key: array for key, array in zip(ARRAYS, arrays, strict=True)}

    @classmethod
    def _of(cls, sizes: dict[str, int], *arrays: Vector) -> Self:
        loss, token_losses, outputs, flat = arrays
        ends = list(accumulate((min(size, BUCKETS) for size in sizes.values()), initial=0))
        if ends[-1] != len(flat):
            raise ValueError(f"its tensors should have {ends[-1]} values, and have {len(flat)}")
        gradients = {name: flat[start:end] for name, (start, end) in zip(sizes, pairwise(ends), strict=True)}
        return cls(float(loss[0]), token_losses, gradients, sizes, outputs)

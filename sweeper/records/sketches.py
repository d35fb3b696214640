"""One step's loss and gradients, in a form small enough to keep: the content of sketches.safetensors."""

import json
from dataclasses import dataclass, field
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
ARRAYS = "loss", "token_losses", "outputs", "gradients"  # the keys in the file

Vector = NDArray[np.floating]


@dataclass
class Sketches:
    loss: float
    token_losses: Vector
    gradients: dict[str, Vector]  # each of at most BUCKETS values
    sizes: dict[str, int]  # of the tensors sketched
    outputs: Vector = field(default_factory=lambda: np.zeros((0, 0)))  # one row per layer, to locate a fault

    def to_bytes(self) -> bytes:
        # One array for all tensors: a thousand cells of five hundred tensors are then quick to read.
        flat = np.concatenate([self.gradients[name] for name in self.sizes], dtype=np.float32)
        arrays = dict(zip(ARRAYS, (np.array([self.loss]), self.token_losses, self.outputs, flat), strict=True))
        return safetensors.numpy.save(arrays, metadata={"sizes": json.dumps(self.sizes)})

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with safe_open(path, framework="numpy") as file:
                sizes = json.loads(file.metadata()["sizes"])
                loss, token_losses, outputs, flat = map(file.get_tensor, ARRAYS)
            ends = list(accumulate((min(size, BUCKETS) for size in sizes.values()), initial=0))
            if ends[-1] != len(flat):
                raise ValueError(f"its tensors should have {ends[-1]} values, and have {len(flat)}")
            gradients = {name: flat[start:end] for name, (start, end) in zip(sizes, pairwise(ends), strict=True)}
            return cls(float(loss[0]), token_losses, gradients, sizes, outputs)
        except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
            raise BadInput(f"{path} is missing or damaged: {error}") from error

"""The distances between two steps, from their sketches."""

import math
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import compress
from typing import Any

import numpy as np

from sweeper.records.results import Distances
from sweeper.records.sketches import Sketches, Vector

LOSS = "the loss"
SAFE_SQUARES = 1e-25, 1e35  # a sum in this range has lost nothing to fp32's underflow or overflow


@np.errstate(all="ignore")
def measure(cell: Sketches, reference: Sketches, between: list[str]) -> Distances:
    """A gradient that one side lacks counts as zeros."""
    sizes = cell.sizes | reference.sizes
    names = list(reference.sizes | cell.sizes)
    norms, own_norms, gaps, non_finite = [], [], [], []
    for name in names:
        truth, own = _gradient(reference, name, sizes[name]), _gradient(cell, name, sizes[name])
        lengths = _norm(truth), _norm(own), _norm(own - truth)
        if not math.isfinite(lengths[2]):
            non_finite.append(name)
            lengths = 0.0, 0.0, 0.0
        norms.append(lengths[0])
        own_norms.append(lengths[1])
        gaps.append(lengths[2])

    loss = _relative(np.array([cell.loss]), np.array([reference.loss]))
    both = len(cell.token_losses) == len(reference.token_losses)  # a task may give only their sum
    token_loss = _relative(cell.token_losses, reference.token_losses) if both else 0.0
    if not math.isfinite(loss + token_loss):
        non_finite.insert(0, LOSS)
        loss = token_loss = 0.0
    errors = map(_relative, cell.outputs, reference.outputs)
    outputs = [error if math.isfinite(error) else 1.0 for error in errors]
    counts = [sizes[name] for name in names]
    return Distances(between, loss, token_loss, outputs, names, counts, norms, own_norms, gaps, non_finite)


def without(distances: Distances, patterns: list[str]) -> Distances:
    """Less the tensors whose names match."""
    if not patterns:
        return distances

    def stays(name: str) -> bool:
        return name == LOSS or not any(fnmatchcase(name, pattern) for pattern in patterns)

    kept = list(map(stays, distances.names))
    keys = "names", "sizes", "norms", "own_norms", "gaps", "noise"
    lists: dict[str, Any] = {key: list(compress(getattr(distances, key), kept)) for key in keys}
    later = distances.later and without(distances.later, patterns)
    return replace(distances, non_finite=list(filter(stays, distances.non_finite)), later=later, **lists)


def _gradient(sketches: Sketches, name: str, size: int) -> Vector:
    return sketches.gradients[name] if sketches.sizes.get(name) == size else np.zeros(1)


def _norm(vector: Vector) -> float:
    """Widened only if need be, and then without BLAS, whose threads would spin on."""
    if vector.dtype == np.float32 and SAFE_SQUARES[0] < (square := vector.dot(vector)) < SAFE_SQUARES[1]:
        return math.sqrt(square)
    return math.sqrt(np.square(vector, dtype=np.float64).sum())


def _relative(own: Vector, truth: Vector) -> float:
    return _norm(own - truth) / (_norm(truth) or 1)

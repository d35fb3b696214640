"""Distances between two training steps, computed from their sketches, and the relative errors they amount to."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sweeper.config import Check
from sweeper.records import Distances, Errors, Sketches, Vector

LOSS = "the loss"
SAFE_SQUARES = 1e-25, 1e35  # a sum in this range has lost nothing to fp32's underflow or overflow
NOISE_MARGIN = 1e5  # at the default tolerance, a correct cell may be thirty times as noisy as the reference


@np.errstate(all="ignore")
def measure(cell: Sketches, reference: Sketches, between: list[str]) -> Distances:
    """Compare a cell's step with the reference's. A gradient that one side lacks counts as zeros."""
    sizes = cell.sizes | reference.sizes
    names = list(reference.sizes | cell.sizes)
    norms = []
    own_norms = []
    gaps = []
    non_finite = []
    for name in names:
        truth = _gradient(reference, name, sizes[name])
        own = _gradient(cell, name, sizes[name])
        finite = math.isfinite(gap := _norm(own - truth))
        if not finite:
            non_finite.append(name)
        norms.append(_norm(truth) if finite else 0.0)
        own_norms.append(_norm(own) if finite else 0.0)
        gaps.append(gap if finite else 0.0)

    loss = relative_error(np.array([cell.loss]), np.array([reference.loss]))
    both = len(cell.token_losses) == len(reference.token_losses)  # a task may give only their sum
    token_loss = relative_error(cell.token_losses, reference.token_losses) if both else 0.0
    if not math.isfinite(loss + token_loss):
        non_finite.insert(0, LOSS)
        loss = token_loss = 0.0
    errors = map(relative_error, cell.outputs, reference.outputs)
    outputs = [error if math.isfinite(error) else 1.0 for error in errors]
    counts = [sizes[name] for name in names]
    found = Distances(between, loss, token_loss, outputs, names, counts, norms, own_norms, gaps, non_finite)
    if len(cell.generated) and len(reference.generated):
        error = relative_error(cell.generated, reference.generated)
        found.generation = error if math.isfinite(error) else 1.0
    found.variants = {name: measure(variant, reference, []) for name, variant in cell.variants.items()}
    return found


def rounding_noise(again: Mapping[str, Vector], gradients: Mapping[str, Vector]) -> dict[str, float]:
    """How much of each gradient is rounding noise, as a share of the whole gradient's norm.

    `again` holds the sketches of the same step, computed with other roundings.
    """
    whole = math.hypot(*map(_norm, gradients.values())) or 1
    return {name: float(np.nan_to_num(_norm(own - gradients[name]) / whole)) for name, own in again.items()}


def later_steps(distances: Distances) -> Iterator[tuple[str, Distances]]:
    """The later step and each of its variants, with words that say which it is."""
    later = distances.later
    if later:
        yield "in a later step", later
        for name, variant in later.variants.items():
            yield f"in a later step {name}", replace(variant, noise=later.noise)


def without(distances: Distances, patterns: list[str]) -> Distances:
    """Drop the tensors whose names match one of the patterns."""
    if not patterns:
        return distances

    def is_kept(name: str) -> bool:
        return name == LOSS or not any(fnmatchcase(name, pattern) for pattern in patterns)

    kept = list(map(is_kept, distances.names))
    keys = "names", "sizes", "norms", "own_norms", "gaps", "noise"
    lists: dict[str, Any] = {key: list(compress(getattr(distances, key), kept)) for key in keys}
    lists["variants"] = {name: without(variant, patterns) for name, variant in distances.variants.items()}
    later = distances.later and without(distances.later, patterns)
    return replace(distances, non_finite=list(filter(is_kept, distances.non_finite)), later=later, **lists)


def _gradient(sketches: Sketches, name: str, size: int) -> Vector:
    return sketches.gradients[name] if sketches.sizes.get(name) == size else np.zeros(1)


def _norm(vector: Vector) -> float:
    """L2 norm. Upcasts to fp64 only if fp32 is unsafe, and then avoids BLAS, whose threads keep spinning."""
    if vector.dtype == np.float32 and SAFE_SQUARES[0] < (square := vector.dot(vector)) < SAFE_SQUARES[1]:
        return math.sqrt(square)
    return math.sqrt(np.square(vector, dtype=np.float64).sum())


def relative_error(own: Vector, truth: Vector) -> float:
    return _norm(own - truth) / (_norm(truth) or 1)


def grad_error(distances: Distances) -> float:
    """Relative error of the whole gradient."""
    return math.hypot(*distances.gaps) / (math.hypot(*distances.norms) or 1)


def cosine(distances: Distances) -> float:
    truth, own, gap = (math.hypot(*norms) for norms in (distances.norms, distances.own_norms, distances.gaps))
    return (truth**2 + own**2 - gap**2) / (2 * truth * own) if truth * own else 0.0


def tensor_errors(distances: Distances, check: Check, exact: bool) -> NDArray[np.float64]:
    """Relative error per tensor. A gradient that should be zero, such as a key bias's, holds only rounding noise,
    so the denominator is at least a small fraction of a typical gradient of that size. `exact` means an fp32 cell.
    """
    norms = np.array(distances.norms)
    sizes = np.array(distances.sizes)
    typical = np.linalg.norm(norms) * np.sqrt(sizes / sizes.sum())
    floors = (check.logic_floor if exact else check.tensor_floor) * typical
    if exact and distances.noise:  # a gradient can be small and yet exact, or larger and yet mostly cancel
        by_noise = np.minimum(typical, NOISE_MARGIN * np.array(distances.noise) * np.linalg.norm(norms))
        floors = np.maximum(by_noise, floors * (norms < floors / 100))
    scale = np.maximum(norms, floors)
    return np.array(distances.gaps) / np.where(scale > 0, scale, 1)


def summarise(distances: Distances, check: Check, exact: bool) -> Errors | None:
    if distances.non_finite:
        return None
    errors = tensor_errors(distances, check, exact)
    worst = int(errors.argmax())
    return Errors(
        loss=distances.loss,
        token_loss=distances.token_loss,
        grad=grad_error(distances),
        cosine=cosine(distances),
        worst_tensor=distances.names[worst],
        worst_tensor_error=float(errors[worst]),
        by_layer=_errors_by_layer(distances),
    )


def _errors_by_layer(distances: Distances) -> dict[str, float]:
    squares: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for name, gap, norm in zip(distances.names, distances.gaps, distances.norms, strict=True):
        sums = squares[layer_of(name)]
        sums[0] += gap * gap
        sums[1] += norm * norm
    return {layer: math.sqrt(gap / (norm or 1)) for layer, (gap, norm) in squares.items()}


@cache
def layer_of(tensor: str) -> str:
    return next((part for part in tensor.split(".") if part.isdecimal()), "other")

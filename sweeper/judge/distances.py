"""The distances between two steps, from their sketches."""

import math

import numpy as np

from sweeper.records.results import Distances
from sweeper.records.sketches import Sketches, Vector

LOSS = "the loss"


def measure(cell: Sketches, reference: Sketches, between: list[str]) -> Distances:
    """A gradient that one side lacks counts as zeros."""
    sizes = cell.sizes | reference.sizes
    names = list(reference.sizes | cell.sizes)
    norms, gaps, non_finite = [], [], []
    product = own_square = 0.0
    for name in names:
        truth = _gradient(reference, name, sizes[name])
        own = _gradient(cell, name, sizes[name])
        norm, gap = _norm(truth), _norm(own - truth)
        if math.isfinite(gap):
            product += float(own @ truth) if len(own) == len(truth) else 0.0
            own_square += _norm(own) ** 2
        else:
            non_finite.append(name)
            norm = gap = 0.0
        norms.append(norm)
        gaps.append(gap)

    loss = _ratio(abs(cell.loss - reference.loss), abs(reference.loss))
    token_loss = _ratio(_norm(cell.token_losses - reference.token_losses), _norm(reference.token_losses))
    if not math.isfinite(loss + token_loss):
        non_finite.insert(0, LOSS)
        loss = token_loss = 0.0
    cosine = _ratio(product, math.sqrt(own_square) * math.hypot(*norms))
    return Distances(between, loss, token_loss, cosine, names, [sizes[n] for n in names], norms, gaps, non_finite)


def _gradient(sketches: Sketches, name: str, size: int) -> Vector:
    return sketches.gradients[name].astype(np.float64) if sketches.sizes.get(name) == size else np.zeros(1)


def _norm(vector: Vector) -> float:
    wide = vector.astype(np.float64, copy=False)
    return math.sqrt(wide @ wide)


def _ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else numerator

"""The errors that distances amount to."""

import math
from collections import defaultdict
from functools import cache

import numpy as np
from numpy.typing import NDArray

from sweeper.config.settings import Check
from sweeper.records.report import Errors
from sweeper.records.results import Distances

NOISE_MARGIN = 1e5  # at the usual tolerance, an honest cell may be thirty times as noisy as the reference


def whole(distances: Distances) -> float:
    return math.hypot(*distances.gaps) / (math.hypot(*distances.norms) or 1)


def cosine(distances: Distances) -> float:
    truth, own, gap = (math.hypot(*norms) for norms in (distances.norms, distances.own_norms, distances.gaps))
    return (truth**2 + own**2 - gap**2) / (2 * truth * own) if truth * own else 0.0


def by_tensor(distances: Distances, check: Check, exact: bool) -> NDArray[np.float64]:
    """Relative errors. A tensor whose true gradient is zero, such as a key bias, holds only rounding noise,
    so it is measured against at least a small share of a typical gradient of its size.
    """
    norms, sizes = np.array(distances.norms), np.array(distances.sizes)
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
    errors = by_tensor(distances, check, exact)
    worst = int(errors.argmax())
    return Errors(
        loss=distances.loss,
        token_loss=distances.token_loss,
        grad=whole(distances),
        cosine=cosine(distances),
        worst_tensor=distances.names[worst],
        worst_tensor_error=float(errors[worst]),
        by_layer=by_layer(distances),
    )


def by_layer(distances: Distances) -> dict[str, float]:
    squares: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for name, gap, norm in zip(distances.names, distances.gaps, distances.norms, strict=True):
        sums = squares[layer_of(name)]
        sums[0] += gap * gap
        sums[1] += norm * norm
    return {layer: math.sqrt(gap / (norm or 1)) for layer, (gap, norm) in squares.items()}


@cache
def layer_of(tensor: str) -> str:
    return next((part for part in tensor.split(".") if part.isdecimal()), "other")

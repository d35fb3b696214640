"""The two checks: rounding, against the yardstick, and logic, in fp32. Each returns its complaint, if any."""

import math
from collections import defaultdict
from functools import cache

import numpy as np
from numpy.typing import NDArray

from sweeper.records.config import Check
from sweeper.records.report import Errors
from sweeper.records.results import Distances


def unusable(distances: Distances) -> str | None:
    """Why nothing could pass against these distances' reference."""
    if not distances.non_finite and not any(distances.norms):
        return "the reference's gradient is all zeros"
    return None


def whole_error(distances: Distances) -> float:
    return math.hypot(*distances.gaps) / (math.hypot(*distances.norms) or 1)


def tensor_errors(distances: Distances, check: Check) -> NDArray[np.float64]:
    """Relative errors. A tensor whose true gradient is zero, such as a key bias, holds only rounding noise,
    so each is measured against at least a small share of a typical gradient of its size.
    """
    norms, sizes = np.array(distances.norms), np.array(distances.sizes)
    typical = np.linalg.norm(norms) * np.sqrt(sizes / sizes.sum())
    scale = np.maximum(norms, check.tensor_floor * typical)
    return np.array(distances.gaps) / np.where(scale > 0, scale, 1)


def summarise(distances: Distances, check: Check) -> Errors | None:
    if distances.non_finite:
        return None
    errors = tensor_errors(distances, check)
    worst = int(errors.argmax())
    return Errors(
        loss=distances.loss,
        token_loss=distances.token_loss,
        grad=whole_error(distances),
        cosine=distances.cosine,
        worst_tensor=distances.names[worst],
        worst_tensor_error=float(errors[worst]),
        by_layer=layer_errors(distances),
    )


def layer_errors(distances: Distances) -> dict[str, float]:
    squares: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for name, gap, norm in zip(distances.names, distances.gaps, distances.norms, strict=True):
        sums = squares[layer_of(name)]
        sums[0] += gap * gap
        sums[1] += norm * norm
    return {layer: math.sqrt(gap / (norm or 1)) for layer, (gap, norm) in squares.items()}


@cache
def layer_of(tensor: str) -> str:
    return next((part for part in tensor.split(".") if part.isdecimal()), "other")


def rounding(cell: Distances, yardstick: Distances, check: Check) -> str | None:
    if cell.non_finite:
        return _not_finite(cell)
    usual = whole_error(yardstick)
    if (error := whole_error(cell)) > (limit := check.factor * usual + check.grad_slack):
        return _over("the gradient", error, limit)
    if cell.token_loss > (limit := check.factor * yardstick.token_loss + check.token_loss_slack):
        return _over("the per-token loss", cell.token_loss, limit)
    # Signed errors cancel in a mean, so the yardstick's can be small by luck. Only a gross one counts.
    if cell.loss > (limit := check.gross_loss + yardstick.token_loss):
        return _over("the mean loss", cell.loss, limit)
    # Luck can favour one of the yardstick's tensors too, so none counts as better than its whole gradient.
    by_name = dict(zip(yardstick.names, tensor_errors(yardstick, check), strict=True))
    limits = check.tensor_factor * np.array([max(usual, by_name.get(name, 0)) for name in cell.names])
    return _worst_tensor(cell, tensor_errors(cell, check), limits + check.grad_slack)


def logic(twin: Distances, check: Check) -> str | None:
    if twin.non_finite:
        return _not_finite(twin)
    errors = tensor_errors(twin, check)
    if complaint := _worst_tensor(twin, errors, np.full_like(errors, check.logic_tolerance)):
        return complaint
    if (error := max(twin.loss, twin.token_loss)) > check.logic_tolerance:
        return _over("the loss", error, check.logic_tolerance)
    return None


def _worst_tensor(distances: Distances, errors: NDArray[np.float64], limits: NDArray[np.float64]) -> str | None:
    if not (failing := int((errors > limits).sum())):
        return None
    worst = int((errors / limits).argmax())
    others = f", with {failing - 1} more of {len(errors)} tensors" if failing > 1 else ""
    return _over(f"the gradient of {distances.names[worst]}", errors[worst], limits[worst]) + others


def _over(what: str, error: float, limit: float) -> str:
    return f"{what} is off by {error:.2g} (limit {limit:.2g})"


def _not_finite(distances: Distances) -> str:
    more = len(distances.non_finite) - 1
    return f"NaN or inf in {distances.non_finite[0]}" + (f" and {more} more tensors" if more else "")

"""The equivalence checks. Each yields its failures, the most informative first."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from sweeper.config import Check
from sweeper.judge.distances import cosine, grad_error, later_steps, layer_of, tensor_errors
from sweeper.records import Diagnosis, Distances, Result, Speed

NAMED_TENSORS = 10
GENERATION = "the distribution that it generates from"
# An fp32 forward pass is accurate to about 1e-6. An error above this share of the tolerance puts the bug there.
FORWARD_SHARE = 1 / 20


@dataclass
class Failure:
    message: str
    diagnosis: Diagnosis
    passes_at: tuple[str, float] | None = None  # a key of `check`, and the value at which it would pass
    in_loss: bool = False  # the model's predictions are right, and the loss made of them is not


def unusable(distances: Distances) -> str | None:
    """Why these distances cannot be judged, or None if they can."""
    if not distances.names:
        return "check.exclude leaves no tensor to compare"
    if not distances.non_finite and not any(distances.norms):
        return "the reference's gradient is all zeros"
    return None


def logic(twin: Distances, check: Check) -> Iterator[Failure]:
    """Check an fp32 twin against the reference. In fp32, only a bug moves a tensor beyond the tolerance."""
    tolerance = check.logic_tolerance
    by_tensor = tensor_errors(twin, check, exact=True)
    noticeable = FORWARD_SHARE * tolerance
    departs = [error > noticeable for error in (*twin.outputs, twin.token_loss)]
    found = _diagnose("logic", twin, by_tensor / tolerance, departs, loss_departs := twin.loss > noticeable)
    failure = partial(Failure, in_loss=loss_departs and not any(departs))
    if twin.non_finite:
        yield Failure(_not_finite(twin), replace(found, tensors=twin.non_finite[:NAMED_TENSORS]))
    elif found.tensors:
        message = _worst_tensor(twin, by_tensor, np.full_like(by_tensor, tolerance))
        yield failure(message, found, ("logic_tolerance", by_tensor.max()))
    error = max(twin.loss, twin.token_loss)
    if error > tolerance:
        yield failure(off_by("the loss", error, tolerance), found, ("logic_tolerance", error))
    if twin.generation > tolerance:
        message = off_by(GENERATION, twin.generation, tolerance)
        yield Failure(message, Diagnosis("generation"), ("logic_tolerance", twin.generation))
    yield from _in_later_steps(twin, lambda step: logic(step, check))


def rounding(cell: Distances, yardstick: Distances, check: Check, leeway: float = 1) -> Iterator[Failure]:
    """Check a cell in its own precision: its error must stay within a multiple of the yardstick's (plain bf16)."""
    factor = leeway * check.factor
    tensor_factor = leeway * check.tensor_factor
    bf16_error = grad_error(yardstick)
    # A yardstick tensor can be accurate by chance, so its error counts as at least the whole gradient's.
    by_name = dict(zip(yardstick.names, tensor_errors(yardstick, check, exact=False), strict=True))
    bf16_by_tensor = np.array([max(bf16_error, by_name.get(name, 0), 1e-12) for name in cell.names])
    by_tensor = tensor_errors(cell, check, exact=False)
    limits = tensor_factor * bf16_by_tensor + check.grad_slack
    pairs = zip((*cell.outputs, cell.token_loss), (*yardstick.outputs, yardstick.token_loss), strict=False)
    departs = [own > factor * plain + check.token_loss_slack for own, plain in pairs]
    loss_departs = cell.loss > factor * yardstick.token_loss + check.grad_slack
    excess = by_tensor / (factor * bf16_by_tensor + check.grad_slack)
    found = _diagnose("rounding", cell, excess, departs, loss_departs)
    failure = partial(Failure, in_loss=loss_departs and not any(departs))

    if cell.non_finite:
        yield Failure(_not_finite(cell), replace(found, tensors=cell.non_finite[:NAMED_TENSORS]))
        return
    for what, error, plain, slack in (
        ("the gradient", grad_error(cell), bf16_error, check.grad_slack),
        ("the per-token loss", cell.token_loss, yardstick.token_loss, check.token_loss_slack),
    ):
        if error > (limit := factor * plain + slack):
            yield failure(off_by(what, error, limit), found, ("factor", (error - slack) / leeway / (plain or 1e-12)))
    # Signed errors cancel in a mean, so the yardstick's can be small by chance. Only a gross error fails.
    if cell.loss > (limit := check.gross_loss + yardstick.token_loss):
        yield failure(off_by("the mean loss", cell.loss, limit), found, ("gross_loss", cell.loss))
    if (by_tensor > limits).any():
        needed = (by_tensor / bf16_by_tensor).max() / leeway
        yield failure(_worst_tensor(cell, by_tensor, limits), found, ("tensor_factor", needed))
    if cell.generation > (limit := factor * yardstick.generation + check.grad_slack):
        needed = (cell.generation - check.grad_slack) / leeway / (yardstick.generation or 1e-12)
        yield Failure(off_by(GENERATION, cell.generation, limit), Diagnosis("generation"), ("factor", needed))
    later = yardstick.later
    if later and not later.non_finite:  # fewer tokens, so noisier
        yield from _in_later_steps(cell, lambda step: rounding(step, later, check, check.later_factor))


def direction(cell: Distances, minimum: float) -> Iterator[Failure]:
    """Check only the gradient's cosine similarity. Replaces `rounding` when `check.min_cosine` is set."""
    if cell.non_finite:
        yield Failure(_not_finite(cell), Diagnosis("rounding", cell.non_finite[:NAMED_TENSORS]))
    elif (similarity := cosine(cell)) < minimum:
        yield Failure(f"the cosine with fp32 is {similarity:.4f} (minimum {minimum:g})", Diagnosis("rounding"))
    yield from _in_later_steps(cell, lambda step: direction(step, minimum))


def runtime_checks(result: Result, baseline: Speed | None, finer_by: int, check: Check) -> Iterator[Failure]:
    """Check what the worker observed besides gradients. `finer_by` is its mantissa bits less the baseline's."""
    for name, fault in result.faults.items():
        yield Failure(fault, Diagnosis(name))
    for kernel, error in result.stand_ins.items():
        if error > check.stand_in_tolerance:
            message = off_by(f"against its fp32 reference implementation, {kernel}", error, check.stand_in_tolerance)
            yield Failure(message, Diagnosis("kernel"), ("stand_in_tolerance", error))
    update = result.update
    if update and update.error > check.update_tolerance:
        message = off_by(f"the change in {update.tensor}", update.error, check.update_tolerance)
        yield Failure(message, Diagnosis("update", [update.tensor]), ("update_tolerance", update.error))
    if result.speed and baseline and (drift := _drift(result.speed, baseline, finer_by)) > check.loss_drift:
        message = f"the loss drifts from the baseline's by {drift:.2g} (limit {check.loss_drift:.2g})"
        yield Failure(message, Diagnosis("training"), ("loss_drift", drift))


def _drift(cell: Speed, baseline: Speed, finer_by: int) -> float:
    """Loss gap in the last pass that both ran, less an allowance: correct runs diverge more as they learn more."""
    steps = len(baseline.step_tokens)
    end = min(len(cell.losses), len(baseline.losses)) // steps * steps
    if end == 0:
        return 0
    (own_first, own), (first, plain) = (
        (fmean(s.losses[:steps]), fmean(s.losses[end - steps : end])) for s in (cell, baseline)
    )
    # Weights start as exact bf16 values, so autocast rounds the first small updates away. A finer dtype keeps them, and
    # may learn while the baseline does not. Only then do the cell's own losses raise its allowance.
    learnt = max(abs(first - plain), own_first - own if finer_by > 0 else 0)
    allowed = 2 * learnt if finer_by else learnt / 2
    return (abs(own - plain) - allowed) / (abs(first) or 1)


def _diagnose(
    check: str, distances: Distances, excess: NDArray[np.float64], departs: list[bool], loss_departs: bool
) -> Diagnosis:
    """Locate a failure. `excess` is error / limit per tensor; `departs` flags each layer's output, then the head's."""
    failing = [distances.names[index] for index in np.argsort(-excess) if excess[index] > 1]
    found = Diagnosis(check, failing[:NAMED_TENSORS])
    if any(departs):
        first = departs.index(True)
        found.direction, found.layer = "forward", first if first < len(departs) - 1 else None
    elif loss_departs:
        found.direction = "forward"
    elif distances.outputs:  # the backward pass starts at the last layer
        layers = [int(layer) for layer in map(layer_of, failing + distances.non_finite) if layer.isdecimal()]
        found.direction, found.layer = "backward", max(layers, default=None)
    return found


def _in_later_steps(distances: Distances, failures: Callable[[Distances], Iterator[Failure]]) -> Iterator[Failure]:
    for which, step in later_steps(distances):
        yield from (replace(failure, message=f"{which}, {failure.message}") for failure in failures(step))


def _worst_tensor(distances: Distances, by_tensor: NDArray[np.float64], limits: NDArray[np.float64]) -> str:
    worst = int((by_tensor / limits).argmax())
    failing = int((by_tensor > limits).sum())
    others = f", with {failing - 1} more of {len(limits)} tensors" if failing > 1 else ""
    return off_by(f"the gradient of {distances.names[worst]}", by_tensor[worst], limits[worst]) + others


def off_by(what: str, error: float, limit: float) -> str:
    return f"{what} is off by {error:.2g} (limit {limit:.2g})"


def _not_finite(distances: Distances) -> str:
    more = len(distances.non_finite) - 1
    return f"NaN or inf in {distances.non_finite[0]}" + (f" and {more} more tensors" if more else "")

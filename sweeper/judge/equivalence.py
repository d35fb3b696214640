"""The checks. Each yields its complaints, the most telling first."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from sweeper.config.settings import Check
from sweeper.judge.distances import cosine, grad_error, layer_of, tensor_errors
from sweeper.records.report import Diagnosis
from sweeper.records.results import Distances, Result, Speed

NAMED_TENSORS = 10
# An fp32 forward pass is good to about 1e-6. Past this share of the tolerance, it is where a fault began.
FORWARD_SHARE = 1 / 20


@dataclass
class Complaint:
    words: str
    diagnosis: Diagnosis
    remedy: tuple[str, float] | None = None  # a key of `check`, and the value at which there would be none


def unusable(distances: Distances) -> str | None:
    """Why nothing could pass against these distances' reference."""
    if not distances.names:
        return "check.exclude leaves no tensor to compare"
    if not distances.non_finite and not any(distances.norms):
        return "the reference's gradient is all zeros"
    return None


def logic(twin: Distances, check: Check) -> Iterator[Complaint]:
    """In fp32, where nothing but a fault moves a tensor."""
    tolerance, by_tensor = check.logic_tolerance, tensor_errors(twin, check, exact=True)
    noticeable = FORWARD_SHARE * tolerance
    departs = [error > noticeable for error in (*twin.outputs, twin.token_loss)]
    found = _diagnose("logic", twin, by_tensor / tolerance, departs)
    if twin.non_finite:
        yield Complaint(_not_finite(twin), replace(found, tensors=twin.non_finite[:NAMED_TENSORS]))
    elif found.tensors:
        words = _worst_tensor(twin, by_tensor, np.full_like(by_tensor, tolerance))
        yield Complaint(words, found, ("logic_tolerance", by_tensor.max()))
    if (error := max(twin.loss, twin.token_loss)) > tolerance:
        yield Complaint(_over("the loss", error, tolerance), found, ("logic_tolerance", error))
    if twin.later:
        yield from map(_in_later_step, logic(twin.later, check))


def rounding(cell: Distances, yardstick: Distances, check: Check, leeway: float = 1) -> Iterator[Complaint]:
    """In the cell's own precision, against the rounding that plain bf16 has."""
    factor, tensor_factor, usual = leeway * check.factor, leeway * check.tensor_factor, grad_error(yardstick)
    # Luck can favour one of the yardstick's tensors, so none counts as better than its whole gradient.
    by_name = dict(zip(yardstick.names, tensor_errors(yardstick, check, exact=False), strict=True))
    usual_by_tensor = np.array([max(usual, by_name.get(name, 0), 1e-12) for name in cell.names])
    by_tensor, limits = tensor_errors(cell, check, exact=False), tensor_factor * usual_by_tensor + check.grad_slack
    pairs = zip((*cell.outputs, cell.token_loss), (*yardstick.outputs, yardstick.token_loss), strict=False)
    departs = [own > factor * plain + check.token_loss_slack for own, plain in pairs]
    found = _diagnose("rounding", cell, by_tensor / (factor * usual_by_tensor + check.grad_slack), departs)

    if cell.non_finite:
        yield Complaint(_not_finite(cell), replace(found, tensors=cell.non_finite[:NAMED_TENSORS]))
        return
    for what, error, plain, slack in (
        ("the gradient", grad_error(cell), usual, check.grad_slack),
        ("the per-token loss", cell.token_loss, yardstick.token_loss, check.token_loss_slack),
    ):
        if error > (limit := factor * plain + slack):
            yield Complaint(_over(what, error, limit), found, ("factor", (error - slack) / leeway / (plain or 1e-12)))
    # Signed errors cancel in a mean, so the yardstick's can be small by luck. Only a gross one counts.
    if cell.loss > (limit := check.gross_loss + yardstick.token_loss):
        yield Complaint(_over("the mean loss", cell.loss, limit), found, ("gross_loss", cell.loss))
    if (by_tensor > limits).any():
        needed = (by_tensor / usual_by_tensor).max() / leeway
        yield Complaint(_worst_tensor(cell, by_tensor, limits), found, ("tensor_factor", needed))
    if cell.later and yardstick.later and not yardstick.later.non_finite:  # fewer tokens, so more luck
        yield from map(_in_later_step, rounding(cell.later, yardstick.later, check, check.later_factor))


def direction(cell: Distances, least: float) -> Iterator[Complaint]:
    """In place of `rounding`, for an estimate that only has to point the right way."""
    if cell.non_finite:
        yield Complaint(_not_finite(cell), Diagnosis("rounding", cell.non_finite[:NAMED_TENSORS]))
    elif (similarity := cosine(cell)) < least:
        yield Complaint(f"the cosine with fp32 is {similarity:.4f} (minimum {least:g})", Diagnosis("rounding"))
    if cell.later:
        yield from map(_in_later_step, direction(cell.later, least))


def conduct(result: Result, baseline: Speed | None, finer_by: int, check: Check) -> Iterator[Complaint]:
    """What a cell showed of itself, beside its gradients. Its dtype is `finer_by` bits than the baseline's."""
    for name, fault in result.faults.items():
        yield Complaint(fault, Diagnosis(name))
    for kernel, error in result.stand_ins.items():
        if error > check.stand_in_tolerance:
            words = _over(f"against its fp32 stand-in, {kernel}", error, check.stand_in_tolerance)
            yield Complaint(words, Diagnosis("kernel"), ("stand_in_tolerance", error))
    if (update := result.update) and update.error > check.update_tolerance:
        words = _over(f"the change in {update.tensor}", update.error, check.update_tolerance)
        yield Complaint(words, Diagnosis("update", [update.tensor]), ("update_tolerance", update.error))
    if result.speed and baseline and (drift := _drift(result.speed, baseline, finer_by)) > check.loss_drift:
        words = f"the loss drifts from the baseline's by {drift:.2g} (limit {check.loss_drift:.2g})"
        yield Complaint(words, Diagnosis("training"), ("loss_drift", drift))


def _drift(cell: Speed, baseline: Speed, finer_by: int) -> float:
    """In the last pass that both made. The faster a run learns, the more two honest ones part, so that is allowed."""
    steps = len(baseline.step_tokens)
    if (end := min(len(cell.losses), len(baseline.losses)) // steps * steps) == 0:
        return 0
    (own_first, own), (first, plain) = (
        (fmean(s.losses[:steps]), fmean(s.losses[end - steps : end])) for s in (cell, baseline)
    )
    # Weights start on bf16's grid, where autocast rounds the first small updates away. A finer dtype sees them, and
    # may learn while the baseline stands still. No other cell's allowance rests on its own losses.
    learnt = max(abs(first - plain), own_first - own if finer_by > 0 else 0)
    allowed = 2 * learnt if finer_by else learnt / 2
    return (abs(own - plain) - allowed) / (abs(first) or 1)


def _diagnose(check: str, distances: Distances, excess: NDArray[np.float64], departs: list[bool]) -> Diagnosis:
    """`excess` is each tensor's error over its limit; `departs` is of each layer's output, and then of the loss."""
    failing = [distances.names[index] for index in np.argsort(-excess) if excess[index] > 1]
    found = Diagnosis(check, failing[:NAMED_TENSORS])
    if any(departs):
        first = departs.index(True)
        found.direction, found.layer = "forward", first if first < len(departs) - 1 else None
    elif distances.outputs:  # the backward pass comes from the top
        layers = [int(layer) for layer in map(layer_of, failing + distances.non_finite) if layer.isdecimal()]
        found.direction, found.layer = "backward", max(layers, default=None)
    return found


def _in_later_step(complaint: Complaint) -> Complaint:
    return replace(complaint, words=f"in a later step, {complaint.words}")


def _worst_tensor(distances: Distances, by_tensor: NDArray[np.float64], limits: NDArray[np.float64]) -> str:
    worst, failing = int((by_tensor / limits).argmax()), int((by_tensor > limits).sum())
    others = f", with {failing - 1} more of {len(limits)} tensors" if failing > 1 else ""
    return _over(f"the gradient of {distances.names[worst]}", by_tensor[worst], limits[worst]) + others


def _over(what: str, error: float, limit: float) -> str:
    return f"{what} is off by {error:.2g} (limit {limit:.2g})"


def _not_finite(distances: Distances) -> str:
    more = len(distances.non_finite) - 1
    return f"NaN or inf in {distances.non_finite[0]}" + (f" and {more} more tensors" if more else "")

"""The checks of what the user's code can change beyond the checked steps: the optimizer, clipping and randomness."""

import math
from collections.abc import Iterator
from statistics import fmean, stdev

from sweeper.config import Check, Optimizer, OptimizerKind
from sweeper.judge.equivalence import Failure, off_by
from sweeper.records import Diagnosis, Result
from sweeper.records.results import DropoutSamples

SAME_MASKS = 0.01  # two cells drew the same masks if dropout's effect on their losses agrees to within this share
STANDARD_ERRORS = 8  # with eight samples, chance exceeds this once in ten thousand
SPREAD_FLOOR = 1e-5  # as a share of the gradient; a smaller spread is fp32's rounding


def optimizer(cell: Result, reference: Result, settings: Optimizer, check: Check) -> Iterator[Failure]:
    """Compare what clipping and the optimizer made of the same seeded gradients in the two processes."""
    # Other optimizers may round to 16 bits on the way, as Muon does.
    is_adamw = settings.kind is OptimizerKind.adamw and not settings._target_
    key = "logic_tolerance" if is_adamw else "update_tolerance"
    if cell.dry_run:
        for what, truth in reference.dry_run.items():
            error = math.dist(cell.dry_run[what], truth) / (math.hypot(*truth) or 1)
            limit = getattr(check, key)
            if error > limit:
                yield Failure(off_by(f"on seeded gradients, {what}", error, limit), Diagnosis("update"), (key, error))
    for what, error in cell.own_run.items():
        if error > (limit := getattr(check, key)):
            yield Failure(
                off_by(f"on the model's own gradient, {what}", error, limit), Diagnosis("update"), (key, error)
            )


def randomness(cell: Result, reference: Result, check: Check) -> Iterator[Failure]:
    """Require a cell to be random where the reference is, in the same way, and nowhere else."""
    own = cell.randomness
    if not own or not (truth := reference.randomness):
        return
    faults = [
        f"{name} is not one of the model's own rates" for name, p in own.rates.items() if p not in truth.rates.values()
    ]
    for name, draws in own.draws_without.items():
        if name not in truth.rates and draws == truth.draws != own.draws:
            faults.append(f"{name} draws random numbers on top of all that the reference draws")
        if name not in truth.rates and name in own.unsampled:
            faults.append(
                f"{name} acts only in larger batches, where it cannot be compared with the reference's dropout"
            )
    if own.undisabled and not truth.undisabled:
        faults.append(f"{own.undisabled} draws random numbers with dropout off, and the reference draws none")
    if own.in_backward and not truth.in_backward:
        faults.append("the backward pass draws new random numbers, so its dropout masks are not the forward pass's")
    if own.samples and truth.samples:
        faults += _dropout(own.samples, truth.samples, check.logic_tolerance)
    elif own.drops != truth.drops:
        faults.append(f"dropout acts only in {'this cell' if own.drops else 'the reference'}")
    yield from (Failure(fault, Diagnosis("randomness")) for fault in faults)


def _dropout(own: DropoutSamples, truth: DropoutSamples, tolerance: float) -> Iterator[str]:
    """With the same masks, gradients must agree. Padding or a kernel may draw others; then their statistics must."""
    if math.dist(own.losses, truth.losses) <= SAME_MASKS * math.hypot(*truth.losses):
        error = math.dist(own.projections, truth.projections) / math.sqrt(len(truth.projections))
        if error > tolerance:
            yield off_by("under the reference's dropout masks, the gradient", error, tolerance)
        return
    gaps = [mine - theirs for mine, theirs in zip(own.gains, truth.gains, strict=True)]
    error = abs(fmean(gaps))
    if error > (limit := _margin_of_error(gaps) + tolerance):
        yield off_by("with dropout on, the gradient's mean", error, limit)
    # Spreads are compared as ratios. A pretrained model's vary so much that the margin of a difference includes zero.
    pairs = zip(own.spreads, truth.spreads, strict=True)
    log_ratios = [math.log((mine + SPREAD_FLOOR) / (theirs + SPREAD_FLOOR)) for mine, theirs in pairs]
    spread = fmean(own.spreads)
    expected = fmean(truth.spreads)
    if abs(fmean(log_ratios)) > _margin_of_error(log_ratios) and abs(spread - expected) > tolerance:
        yield (
            f"with dropout on, the gradient's spread between seeds is {spread:.2g}, and the reference's {expected:.2g}"
        )


def _margin_of_error(samples: list[float]) -> float:
    """How far chance may move the mean of these samples."""
    return STANDARD_ERRORS * stdev(samples) / math.sqrt(len(samples))

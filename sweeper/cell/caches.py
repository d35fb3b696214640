"""Steps that show a cache in the user's code which is not refreshed when the weights or the batch change.

The weights are moved without touching their version counters, and the real optimizer then takes an idle step. So a
cache learns of the move just as it learns of an update.
"""

import math
from collections.abc import Callable
from typing import Any

from sweeper.cell import updates
from sweeper.cell.loop import Arrangement, Loop
from sweeper.judge.distances import grad_error, measure
from sweeper.models.dropout import without_dropout
from sweeper.records import Sketches

FAR = 1.25  # a factor on every weight, so that a stale copy stands out from bf16's rounding
NEAR = (1 + 2**-12, 1 + 2**-7)  # moves as small as those of one step, and of some dozens
SAME_STEP = 1e-6  # how far two fp32 runs of the same step may differ, if the device sums in no fixed order
NOISE_MARGIN = 10


def decoy_step(loop: Loop, examples: list[Any], arrange: Arrangement, factor: float = FAR) -> None:
    """Fill any cache with what will be stale: other weights, and a micro-batch of the same shape in another order."""
    updates.displace(loop, factor)
    with without_dropout(loop.model):
        loop.backward([arrange(examples)[0][::-1]])
    loop.discard()


def stale_after_small_move(after_decoys: Callable[[list[float]], Sketches]) -> str | None:
    """Find a cache that is kept until the weights have moved enough. Every other check moves them far.

    `after_decoys` takes one fp32 step, always from the same weights, after decoys at these factors of them. Its
    gradient must not depend on the decoys, and is compared with itself: the reference's tolerance is far too wide.
    """
    fresh = after_decoys([FAR])

    def error(decoys: list[float]) -> float:
        return grad_error(measure(after_decoys(decoys), fresh, []))

    limit = max(SAME_STEP, NOISE_MARGIN * error([FAR]))
    for factor in NEAR:
        found = error([FAR, factor])
        if found > limit and math.isfinite(found):
            return (
                f"after the weights have moved by only {factor - 1:.2%}, the gradient is off by {found:.2g} "
                f"(limit {limit:.2g}): something is cached until they have moved further"
            )
    return None

"""Choosing the search's next move from what bounds the leader's step."""

from collections.abc import Mapping, Sequence
from typing import Any

from sweeper.options.base import Bound
from sweeper.options.setup import Setup
from sweeper.records import Speed

# The share of a step below which relieving a bound should gain under 3%. These are estimates: graphs lose a few percent
# to filling their rows up, and kernels that take so little time have probably been fused already.
# So where rows are full already, a gain of nearly 8% from graphs can go untried.
LEAST_SHARE = {Bound.launches: 0.08, Bound.memory: 0.15, Bound.matmuls: 0.0}
# Of such a share, what a move is likely to save; and of a step, where there is no profile.
SAVED_SHARE = {Bound.launches: 1.0, Bound.memory: 0.3, Bound.matmuls: 0.1}
UNPROFILED_GAIN = 0.15


def within_reach(speed: Speed | None, setup: Setup) -> dict[Bound, float]:
    """The shares of a cell's step that a move could shorten. Under graphs, the host's work is outside the layers."""
    shares = speed.shares if speed else {}
    return shares | {Bound.launches: 0} if shares and setup.graphs.active else shares


def waits_for_host(shares: Mapping[Bound, float]) -> bool:
    """Whether it waits long enough for fewer launches to gain."""
    return shares.get(Bound.launches, 0) >= LEAST_SHARE[Bound.launches]


def mostly_waits_for_host(shares: Mapping[Bound, float]) -> bool:
    return shares.get(Bound.launches, 0) > 0.5


def may_wait_for_host(speed: Speed | None, setup: Setup) -> bool:
    """Whether a cell's profile shows enough waiting to gain from, or it was too slow to be profiled."""
    return waits_for_host(within_reach(speed, setup)) or bool(speed and speed.stopped_early)


def next_move(moves: Sequence[Any], shares: Mapping[Bound, float]) -> int:
    """The index of the move to make. Those that relieve a bound give way to one that relieves the largest.

    Launches come first, though: while the GPU waits for the host, a faster kernel shows no gain and would be dropped.
    """
    if not (shares and _relieved(moves[0])):
        return 0
    bound = Bound.launches if waits_for_host(shares) else max(shares, key=shares.__getitem__)
    return next((index for index, move in enumerate(moves) if bound in _relieved(move)), 0)


def can_gain(move: Any, shares: Mapping[Bound, float]) -> bool:
    """Whether the profile leaves a move anything to gain. Without a profile, or a bound that the move names, it may."""
    if not (shares and (bounds := _relieved(move))):
        return True
    return any(shares[bound] >= LEAST_SHARE[bound] for bound in bounds)


def likely_gain(move: Any, shares: Mapping[Bound, float]) -> float | None:
    """A move's likely gain, as a share of the step. None for a move that names no bound."""
    gains = (shares[bound] * SAVED_SHARE[bound] if shares else UNPROFILED_GAIN for bound in _relieved(move))
    return max(gains, default=None)


def against_launches(moves: Sequence[Any]) -> list[Any]:
    """The moves that cut launches and change nothing else."""
    return [move for move in moves if _relieved(move) == (Bound.launches,)]


def _relieved(move: Any) -> tuple[Bound, ...]:
    """The bounds that a move relieves, by the first option of its first form. The user's own code may do anything."""
    if move == "memory" or (setup := move[0].choice.setup).user_code:
        return ()
    option = setup.options.get(move[0].groups[0])
    return option.relieves if option else ()

"""Choosing which of a trainer's own batches the model computes together."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sweeper.batching import prefixes
from sweeper.loops.sizes import token_rows, token_shapes
from sweeper.options.target import noop
from sweeper.runtime import ranks
from sweeper.shadow.recovery import Backup

PADDED_PER_TOKEN = 8  # the merged outputs are padded to the widest batch: at most so many positions per token of room


@dataclass
class Group:
    """Consecutive micro-batches. Their gradients arrive together, so after a failure all are run again."""

    batches: list[Any]
    taken: int = 0
    backup: Backup | None = None
    restore_metrics: Callable[[], None] = noop


def groups_of(batches: list[Any], most_tokens: int, shares_prefixes: bool) -> list[Group]:
    """The fewest groups that each compute at most so many tokens, on any rank. All ranks call it together."""
    rows = [token_rows(batch) if _is_mergeable(batch) else [] for batch in batches]

    def fits(start: int, end: int) -> bool:
        if not all(rows[start:end]):
            return False
        sequences = [row for each in rows[start:end] for row in each]
        tokens = sum(map(len, sequences))
        computed = prefixes.computed_tokens(sequences) if shares_prefixes else tokens
        padded = len(sequences) * max(width for batch in batches[start:end] for _, width in token_shapes(batch))
        has_room = tokens <= prefixes.KEYS_PER_TOKEN * most_tokens and padded <= PADDED_PER_TOKEN * most_tokens
        return has_room and computed <= most_tokens

    groups = []
    start = 0
    while start < len(batches):
        end = start + 1
        while end < len(batches) and fits(start, end + 1):
            end += 1
        end = min(ranks.gather(end))
        groups.append(Group(batches[start:end]))
        start = end
    return groups


def _is_mergeable(batch: Any) -> bool:
    return isinstance(batch, Mapping) and isinstance(batch.get("attention_mask"), Tensor)

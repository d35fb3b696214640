"""The reference log-probabilities that TRL's preference trainers precompute, which belong to the workload.

The first start computes them as the script would. Every later one is given those values, so that no cell's precision
changes its batches, or gets into the cache that the real run reads.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np


def share(trainer: Any, columns: dict[str, Any], recording: bool) -> None:
    """Make the trainer record its precomputed columns in `columns`, or else take them from there."""
    own = getattr(trainer, "_precompute_ref_logps", None)
    if own:
        trainer._precompute_ref_logps = partial(_precompute, own if recording else None, columns)


def _precompute(own: Callable[..., Any] | None, columns: dict[str, Any], dataset: Any, name: str, *args: Any) -> Any:
    if name != "train":  # a cell evaluates nothing
        return dataset
    if own:
        whole = own(dataset, name, *args)
        added = [column for column in whole.column_names if column not in dataset.column_names]
        columns |= {column: np.array(whole[column], np.float32) for column in added}
    for column, values in sorted(columns.items()):
        dataset = dataset.add_column(column, values)
    return dataset

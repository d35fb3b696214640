"""The sizes of a trainer's batches. Any tensor whose name ends in `input_ids` holds tokens, as DPO's do."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sweeper.batching import prefixes
from sweeper.batching.layout import Layout, NotUnderstood
from sweeper.kernels.host_values import on_host
from sweeper.options.setup import Setup
from sweeper.shadow.calls import tensors_in

OF_LAYOUT = ("input_ids", "attention_mask", "position_ids")
OF_OTHER_TOWERS = ("pixel_values", "input_features")


@dataclass(frozen=True)
class Sizes:
    """The sizes of one optimizer step's batches, in tokens with their padding."""

    step: int
    batch: int  # the largest
    width: int  # of the widest

    @classmethod
    def of(cls, batches: list[Any]) -> Self:
        """Read from shapes alone, so that nothing waits for the GPU."""
        shapes = list(map(token_shapes, batches))
        tokens = [sum(rows * width for rows, width in each) for each in shapes]
        widths = [width for each in shapes for _, width in each]
        return cls(sum(tokens), max(tokens, default=0), max(widths, default=0))

    def unsplittable(self, rebatches: bool) -> int:
        return self.width if rebatches else self.batch

    def micro_batch(self, setup: Setup, rebatches: bool) -> int:
        """The largest that the step can have."""
        return max(self.width, min(setup.budget_tokens, self.step)) if rebatches else self.batch


def token_shapes(inputs: Any) -> list[tuple[int, int]]:
    """The rows and the width of each tensor of token ids."""
    return [(ids.shape[:-1].numel(), ids.shape[-1]) for ids in _token_ids(inputs).values()]


def row_lengths(inputs: Any) -> list[int]:
    """The tokens in each of their rows, without padding."""
    lengths: list[int] = []
    for key, ids in _token_ids(inputs).items():
        mask = inputs.get(key.replace("input_ids", "attention_mask"))
        rows = ids.flatten(0, -2)
        if isinstance(mask, Tensor) and mask.numel() == rows.numel():
            lengths += on_host(mask).reshape(rows.shape).ne(0).sum(1).tolist()
        else:
            lengths += [rows.shape[1]] * len(rows)
    return lengths


def rows_of(inputs: Any) -> int:
    return next((len(tensor) for _, tensor in tensors_in(inputs, "") if tensor.ndim), 1)


def for_sizing(inputs: Any) -> Any:
    """A batch without the images or features that it would keep in memory until its step ends."""
    if not _token_ids(inputs):
        return torch.empty(rows_of(inputs), device="meta")
    return {key: value for key, value in inputs.items() if str(key).endswith(OF_LAYOUT)}


def prefix_gain(batches: list[Any], rebatches: bool) -> float:
    """A step's tokens over those that would be computed with shared prefixes.

    The placeholders of images or sounds look alike, but a batch that has any shares nothing.
    """
    if any(str(key).startswith(OF_OTHER_TOWERS) for batch in batches if isinstance(batch, Mapping) for key in batch):
        return 1
    groups = list(map(token_rows, batches))
    return prefixes.gain([list(chain(*groups))] if rebatches else groups)


def token_rows(inputs: Any) -> list[NDArray[np.int64]]:
    """The sequences in a batch's `input_ids`, without their padding."""
    ids = inputs.get("input_ids") if isinstance(inputs, Mapping) else None
    if not (isinstance(ids, Tensor) and ids.ndim == 2):
        return []
    try:
        layout = Layout.read(ids, inputs.get("attention_mask"), inputs.get("position_ids"))
    except NotUnderstood:
        layout = Layout.read(ids, None, None)
    flat = on_host(ids).numpy().astype(np.int64)
    return [flat.take(sequence) for sequence in layout.sequences if len(sequence) > 1]


def _token_ids(inputs: Any) -> dict[str, Tensor]:
    items = inputs.items() if isinstance(inputs, Mapping) else ()
    return {
        key: ids for key, ids in items if str(key).endswith("input_ids") and isinstance(ids, Tensor) and ids.ndim > 1
    }

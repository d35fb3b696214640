"""From a trainer's batches to plain next-token examples, and back."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sweeper.batching.layout import BOUNDARY_KEYS, Layout, NotUnderstood
from sweeper.kernels.host_values import on_host
from sweeper.records import IGNORED, Example

PLAIN_KEYS = {"input_ids", "labels", "attention_mask", "position_ids", "length", "seq_idx", "token_type_ids"}
FILLER = Example(np.zeros(2, np.int64), np.zeros(2, np.bool_))  # it has no label, and so no gradient


def examples_in(batch: Any, relative_positions: bool) -> list[Example]:
    """Undo a collator's padding or packing. With `relative_positions`, as RoPE's are, the first need not be zero."""
    if not isinstance(batch, Mapping) or not {"input_ids", "labels"} <= batch.keys():
        raise NotUnderstood("its batches are not token ids with labels")
    extra = batch.keys() - PLAIN_KEYS - BOUNDARY_KEYS
    if extra:
        raise NotUnderstood(f"its batches hold `{min(extra)}`")
    if batch["input_ids"].ndim != 2 or batch["labels"].shape != batch["input_ids"].shape:
        raise NotUnderstood("its labels are not one per token")
    if "token_type_ids" in batch and batch["token_type_ids"].any():
        raise NotUnderstood("its batches hold token_type_ids")

    layout = Layout.read(batch["input_ids"], batch.get("attention_mask"), batch.get("position_ids"))
    consecutive = all((np.diff(layout.positions[each]) == 1).all() for each in layout.sequences)
    if not (consecutive if relative_positions else layout.counts_from_zero):
        raise NotUnderstood("its positions do not count each example's tokens from zero")
    ids = on_host(batch["input_ids"]).numpy().astype(np.int64)
    labels = on_host(batch["labels"]).numpy().astype(np.int64)
    try:
        examples = [Example.from_labels(ids.take(each), labels.take(each)) for each in layout.sequences]
    except ValueError:
        raise NotUnderstood("its labels are not the next tokens") from None
    if sum(example.labels for example in examples) != (labels[:, 1:] != IGNORED).sum():
        raise NotUnderstood("a token is predicted from padding, or from another example")
    return examples


def collated_like(keys: Collection[str], examples: Sequence[Example]) -> dict[str, Tensor]:
    """The examples as a batch with these keys: in one row if it has positions and no mask, and otherwise padded."""
    packed = "position_ids" in keys and "attention_mask" not in keys
    layout = Layout.of_lengths([len(example) for example in examples], packed)
    columns = {
        "input_ids": layout.fill([example.ids for example in examples]),
        "labels": layout.fill([np.where(example.labelled, example.ids, IGNORED) for example in examples], IGNORED),
        "attention_mask": layout.mask(),
        "position_ids": layout.positions.reshape(layout.shape),
        "token_type_ids": np.zeros(layout.shape, np.int64),
    }
    return {key: torch.from_numpy(column) for key, column in columns.items() if key in keys}


def has_labels_on_padding(batch: Mapping[str, Any]) -> bool:
    """Whether a token has a label although it, or the token before it, is masked."""
    mask = batch.get("attention_mask")
    labels = batch.get("labels")
    if not (isinstance(mask, Tensor) and isinstance(labels, Tensor) and mask.ndim == 2 and mask.shape == labels.shape):
        return False
    masked = on_host(mask) == 0
    labelled = on_host(labels) != IGNORED
    return bool((masked & labelled).any() | (masked[:, :-1] & labelled[:, 1:]).any())

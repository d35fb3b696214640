"""Reading a trainer's batches: where their sequences lie, and whether they are plain next-token examples."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sweeper.records import IGNORED, Example

BOUNDARY_KEYS = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}  # position_ids say the same
PLAIN_KEYS = {"input_ids", "labels", "attention_mask", "position_ids", "length", "seq_idx", "token_type_ids"}
SLICE_LENGTHS = (500, 131, 277, 60)  # the most tokens of each example in the start-up check

Indices = NDArray[np.int64]


class NotUnderstood(Exception):
    """A batch cannot be rearranged with certainty. The message says why."""


def sequences_in(shape: torch.Size, mask: Any, position_ids: Any) -> tuple[list[Indices], Indices]:
    """The indices of each sequence in the flattened batch, and the position of every token.

    As in transformers, a mask makes each row one sequence. Without one, a sequence starts where positions jump.
    """
    for name, value in (("attention_mask", mask), ("position_ids", position_ids)):
        if value is not None and not (isinstance(value, Tensor) and value.shape in (shape, (1, shape[1]))):
            raise NotUnderstood(f"{name} is not one value per token")
    positions = np.broadcast_to(np.arange(shape[1]) if position_ids is None else position_ids.cpu().numpy(), shape)
    if mask is None:
        starts = np.flatnonzero(np.diff(positions, prepend=positions[:, :1]) != 1)
        return np.split(np.arange(shape.numel()), starts[1:]), positions.flatten()
    real = np.broadcast_to(mask.cpu().double().numpy(), shape)
    rows = [np.flatnonzero(row) + index * shape[1] for index, row in enumerate(real)]
    if not np.isin(real, (0, 1)).all() or any(not len(row) or row[-1] - row[0] >= len(row) for row in rows):
        raise NotUnderstood("attention_mask hides more than the padding at the ends of rows")
    return rows, positions.flatten()


def reads_padding(batch: Any) -> bool:
    """Whether a token has a label although it, or the token before it, is masked."""
    mask, labels = (batch.get(key) if isinstance(batch, Mapping) else None for key in ("attention_mask", "labels"))
    if not (isinstance(mask, Tensor) and isinstance(labels, Tensor) and mask.ndim == 2 and mask.shape == labels.shape):
        return False
    masked, labelled = mask == 0, labels != IGNORED
    return bool((masked & labelled).any() | (masked[:, :-1] & labelled[:, 1:]).any())


def examples_in(batch: Any, relative_positions: bool) -> list[Example]:
    """Undo a collator's padding or packing. With `relative_positions`, as RoPE's are, the first need not be zero."""
    if not isinstance(batch, Mapping) or not {"input_ids", "labels"} <= batch.keys():
        raise NotUnderstood("its batches are not token ids with labels")
    if extra := batch.keys() - PLAIN_KEYS - BOUNDARY_KEYS:
        raise NotUnderstood(f"its batches hold `{min(extra)}`")
    shape = batch["input_ids"].shape
    if len(shape) != 2 or batch["labels"].shape != shape:
        raise NotUnderstood("its labels are not one per token")
    if "token_type_ids" in batch and batch["token_type_ids"].any():
        raise NotUnderstood("its batches hold token_type_ids")
    sequences, positions = sequences_in(shape, batch.get("attention_mask"), batch.get("position_ids"))
    offset = not relative_positions and any(positions[each[0]] for each in sequences)
    if offset or any((np.diff(positions[each]) != 1).any() for each in sequences):
        raise NotUnderstood("its positions do not count each example's tokens from zero")
    ids, labels = (batch[key].cpu().numpy().astype(np.int64).flatten() for key in ("input_ids", "labels"))
    try:
        examples = [Example.from_labels(ids[each], labels[each]) for each in sequences]
    except ValueError:
        raise NotUnderstood("its labels are not the next tokens") from None
    if sum(example.labels for example in examples) != (labels.reshape(shape)[:, 1:] != IGNORED).sum():
        raise NotUnderstood("a token is predicted from padding, or from another example")
    return examples


def shortened(examples: list[Example]) -> list[Example]:
    """A few of the examples, of unequal lengths, each cut to the stretch that ends at its last label."""
    labelled = [example for example in examples if example.labels]
    cut: list[Example] = []
    for index, most in enumerate(SLICE_LENGTHS):
        example = labelled[index % len(labelled)]
        end = np.flatnonzero(example.labelled)[-1] + 1
        length = max(2, min(most, end * (len(SLICE_LENGTHS) + 1 - index) // (len(SLICE_LENGTHS) + 1)))
        kept = example.labelled[end - length : end] & (np.arange(length) > index * length // 8)  # unequal labels too
        cut.append(Example(example.ids[end - length : end], kept))
    return cut


def collated_like(keys: Collection[str], examples: list[Example]) -> dict[str, Tensor]:
    """The examples as a batch with these keys: in one row if it has positions and no mask, and otherwise padded."""
    columns = {
        "input_ids": [example.ids for example in examples],
        "labels": [np.where(example.labelled, example.ids, IGNORED) for example in examples],
        "attention_mask": [np.ones_like(example.ids) for example in examples],
        "position_ids": [np.arange(len(example)) for example in examples],
        "token_type_ids": [np.zeros_like(example.ids) for example in examples],
    }
    rows = {key: list(map(torch.from_numpy, column)) for key, column in columns.items() if key in keys}
    if "position_ids" in keys and "attention_mask" not in keys:
        return {key: torch.cat(column)[None] for key, column in rows.items()}
    return {key: pad_sequence(column, True, IGNORED if key == "labels" else 0) for key, column in rows.items()}

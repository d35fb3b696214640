"""Cutting real batches down for the start-up check, which computes in fp32 and has little memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sweeper.batching.layout import BOUNDARY_KEYS, Indices, Layout, NotUnderstood
from sweeper.records import IGNORED, Example

EXAMPLE_TOKENS = (500, 131, 277, 60)  # the most tokens of each example in the start-up check


def short_examples(examples: Sequence[Example], most_tokens: Sequence[int]) -> list[Example]:
    """One example for each limit, cut to the stretch that ends at its last label. Lengths and labels are unequal.

    The second and the third begin as the one before them does, with a label on each side of the fork.
    """
    labelled = [example for example in examples if example.labels]
    parts = len(most_tokens) + 1
    cut: list[Example] = []
    for index, most in enumerate(most_tokens):
        example = labelled[index % len(labelled)]
        end = np.flatnonzero(example.labelled)[-1] + 1
        length = max(2, min(most, end * (parts - index) // parts))
        kept = example.labelled[end - length : end] & (np.arange(length) > index * length // 8)
        ids = example.ids[end - length : end].copy()
        fork = min(length, len(cut[-1])) * index // 3 if index in (1, 2) else 0
        if fork > 1:
            ids[:fork] = cut[-1].ids[:fork]
            kept[fork - 1 : fork + 1] = True
        cut.append(Example(ids, kept))
    return cut


def short_inputs(inputs: Mapping[str, Any], most_tokens: int) -> dict[str, Any]:
    """A model's inputs with two of their sequences or rows, as far as their meaning is understood.

    Sequences are cut only if every tensor has one value for each token or each row: an image's tokens must stay.
    """
    inputs = {key: value for key, value in inputs.items() if key not in BOUNDARY_KEYS}
    tensors = {key: value for key, value in inputs.items() if isinstance(value, Tensor) and value.ndim}
    main = tensors.get("input_ids", tensors.get("inputs_embeds"))
    if not tensors or len({len(tensor) for tensor in tensors.values()}) > 1:
        return inputs
    if main is None or main.ndim < 2:
        return inputs | {key: tensor[:2] for key, tensor in tensors.items()}
    try:
        layout = Layout.read(main, inputs.get("attention_mask"), inputs.get("position_ids"))
    except NotUnderstood:
        return inputs | {key: tensor[:2] for key, tensor in tensors.items()}

    by_length = sorted(layout.sequences, key=len)
    chosen = [by_length[-1], by_length[0]][: len(by_length)]
    if not all(tensor.ndim == 1 or tensor.shape[:2] == layout.shape for tensor in tensors.values()):
        rows = sorted({int(sequence[0]) // layout.shape[1] for sequence in chosen})
        return inputs | {key: tensor[rows] for key, tensor in tensors.items()}

    indices = torch.from_numpy(_short_indices(layout, chosen, most_tokens))
    for key, tensor in tensors.items():
        wanted = indices.to(tensor.device)
        inputs[key] = tensor[wanted[:, 0] // layout.shape[1]] if tensor.ndim == 1 else tensor.flatten(0, 1)[wanted]
    return _with_labels(_with_fork(inputs))


def _short_indices(layout: Layout, chosen: list[Indices], most_tokens: int) -> Indices:
    """The indices, in the flattened batch, of a small batch with the starts of the longest and shortest sequences."""
    if layout.packed:
        return np.concatenate([chosen[0][:most_tokens], chosen[-1][: most_tokens // 4]])[None]
    width = layout.shape[1]
    new_width = min(width, most_tokens)
    rows = []
    for sequence in chosen:
        least_padding = min(width - len(sequence), new_width * 3 // 4)
        kept = sequence[: new_width - least_padding]
        row_start = sequence[0] // width * width
        if sequence[0] > row_start:  # padded on the left
            rows.append(np.pad(kept, (new_width - len(kept), 0), constant_values=row_start))
        else:
            rows.append(np.pad(kept, (0, new_width - len(kept)), constant_values=row_start + width - 1))
    return np.stack(rows)


def _with_fork(inputs: dict[str, Any]) -> dict[str, Any]:
    """Make two sequences begin alike and then differ, whatever they did, so that sharing their prefix is checked."""
    ids = inputs.get("input_ids")
    if not isinstance(ids, Tensor) or ids.ndim != 2:
        return inputs
    sequences = Layout.read(ids, inputs.get("attention_mask"), inputs.get("position_ids")).sequences
    if len(sequences) < 2:
        return inputs
    first, second = sequences[:2]
    fork = min(len(first), len(second)) // 2
    sources = np.arange(ids.numel())
    sources[second[:fork]] = first[:fork]
    sources[second[fork:-1]] = second[fork:-1][::-1]  # the last may be one that a head looks for
    return inputs | {"input_ids": ids.flatten()[torch.from_numpy(sources).to(ids.device)].view_as(ids)}


def _with_labels(inputs: dict[str, Any]) -> dict[str, Any]:
    """If the cut has left only prompts, label them, so that the loss is no NaN and has a gradient."""
    ids = inputs.get("input_ids")
    labels = inputs.get("labels")
    if not (isinstance(ids, Tensor) and isinstance(labels, Tensor) and labels.shape == ids.shape):
        return inputs
    if (labels[:, 1:] != IGNORED).any():
        return inputs
    layout = Layout.read(ids, inputs.get("attention_mask"), inputs.get("position_ids"))
    labelled = layout.fill([np.arange(length) > 0 for length in layout.lengths])
    return inputs | {"labels": ids.where(torch.from_numpy(labelled).to(ids.device), IGNORED)}

"""The inputs through which a model under a setup learns a batch's layout."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sweeper.batching import prefixes
from sweeper.batching.layout import Layout
from sweeper.kernels.varlen import BOUNDS, Bounds, placeholder_mask, to_device
from sweeper.options.target import Target
from sweeper.records import IGNORED, Example


@dataclass
class Batch:
    """A micro-batch of examples, on the device."""

    inputs: dict[str, Any]  # for the model
    positions: Tensor  # that predict a label, in the flattened batch; a shared token may predict several
    targets: Tensor

    @property
    def labels(self) -> Tensor:
        """The targets as transformers takes them: unshifted, and shaped like the ids."""
        labels = torch.full_like(self.inputs["input_ids"], IGNORED)
        labels.view(-1)[self.positions + 1] = self.targets
        return labels


def collate(examples: list[Example], target: Target) -> Batch:
    """Pack the examples into one row, or pad them on the right, as the target's setup says.

    Padding is known by position, so the model needs no pad token, and EOS is never mistaken for one.
    """
    device = target.device
    layout = layout_of(examples, target)
    ids = layout.fill([example.ids for example in examples]).astype(np.int64, copy=False)
    if target.on_layout:
        target.on_layout(layout, ids)
    labelled = np.flatnonzero(np.concatenate([example.labelled for example in examples]))
    positions = layout.tokens[labelled - 1]
    targets = ids.take(layout.tokens[labelled])
    inputs = {"input_ids": to_device(ids, device), **layout_inputs(layout, target, device)}
    return Batch(inputs, to_device(positions, device), to_device(targets, device))


def layout_of(examples: list[Example], target: Target) -> Layout:
    lengths = [len(example) for example in examples]
    if not target.shares_prefixes:
        return Layout.of_lengths(lengths, target.setup.packed)
    return Layout.of_paths(prefixes.paths([example.ids for example in examples]), list(map(np.arange, lengths)))


def layout_inputs(layout: Layout, target: Target, device: torch.device) -> dict[str, Any]:
    """The keywords that describe one packed row, or rows that are padded on the right.

    Right padding needs no mask in a causal model, and attention with one costs four times as much.
    """
    inputs = dict(target.keywords)
    if layout.packed:
        inputs[BOUNDS] = Bounds(layout.lengths, device)
        if target.sharing:
            added, paths = layout.branches()
            inputs[BOUNDS] = Bounds(added, device, paths)
        inputs["position_ids"] = to_device(layout.positions[None], device)
        if target.attends_by_bounds and not target.setup.kernels.patch:  # a patch may read the mask
            inputs["attention_mask"] = placeholder_mask(layout.size, device)
        return inputs
    rows, width = layout.shape
    if target.attends_by_bounds:
        inputs[BOUNDS] = Bounds([width] * rows, device)
    if target.with_mask or target.setup.batching.name == "fixed":
        inputs["attention_mask"] = to_device(layout.mask(), device)
    return inputs

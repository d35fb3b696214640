"""Describing a script that owns its loop, from its first steps, and seeing that a later start takes the same ones."""

import os
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Self

import numpy as np
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from sweeper.cell.sketch import checksum, sketch
from sweeper.config import Lengths
from sweeper.errors import Unsupported
from sweeper.hook import WORLD_SIZE
from sweeper.judge.precisions import advice_on_autocast
from sweeper.loops import describing
from sweeper.loops.describing import Outline
from sweeper.loops.sizes import Sizes, prefix_gain
from sweeper.loops.tuner import sizes_of
from sweeper.loops.watched.steps import OWN_LOOP
from sweeper.models.dropout import has_dropout
from sweeper.records import Item, Job, Steps, Vector, files
from sweeper.records.script import NOT_REPEATED, Script
from sweeper.records.survey import Survey
from sweeper.runtime.sources import imported_sources
from sweeper.workloads.digest import digest

VALUES = "real inputs"  # among the columns of a workload's steps
SAME_VALUES = 0.02  # they may come from another model, whose rounding need not repeat
UNSEEN_BATCHES = "Only the loop's first steps were seen, so a later batch may need more memory. `run` then saves some."


@dataclass
class Beginning:
    """A loop's weights, and the inputs of the step in which it was found."""

    weights: str
    inputs: Item  # their shapes and integers
    values: Vector  # their real numbers

    @classmethod
    def of(cls, outline: Outline, batches: list[Any]) -> Self:
        weights = checksum(dict(nn.ModuleList(outline.models).named_parameters()), outline.device)
        leaves = tree_leaves([dict(batch) if hasattr(batch, "keys") else batch for batch in batches])
        tensors = [leaf.detach() for leaf in leaves if isinstance(leaf, Tensor)]
        exact = [tuple(each.shape) if each.is_floating_point() else each for each in tensors]
        real = [sketch("inputs", each.nan_to_num(0, 0, 0)) for each in tensors if each.is_floating_point()]
        return cls(weights, Item(0, sum(sizes_of(batches)), 1, digest(exact)), np.concatenate([np.zeros(1), *real]))

    def as_steps(self, timed: int) -> Steps:
        """A cell takes whatever steps the script comes to, so this one stands for them."""
        step = [self.inputs]
        return Steps(step, step, [step] * timed, [], {VALUES: self.values})

    def require_same(self, script: Script, steps: Steps) -> None:
        if self.weights != script.weights:
            raise Unsupported(NOT_REPEATED["weights"])
        if self.inputs.digest != steps.check[0].digest:
            raise Unsupported(NOT_REPEATED["batches"])
        if np.linalg.norm(self.values - steps.columns[VALUES]) > SAME_VALUES * np.linalg.norm(self.values):
            raise Unsupported(NOT_REPEATED["batches"])


def describe(job: Job, outline: Outline, weights: str, steps: list[list[Any]], notes: list[str]) -> Survey:
    """`steps` are the main model's batches in each of a few steps."""
    lengths = [sizes_of(step) for step in steps]
    largest = max(Sizes.of(step).batch for step in steps)
    script = outline.as_script(
        weights=weights,
        processes=int(os.environ.get(WORLD_SIZE, 1)),
        step_tokens=fmean(map(sum, lengths)),
        largest_batch_tokens=largest or max(1, outline.batch_size),
        own_step=OWN_LOOP,
        warnings=[UNSEEN_BATCHES],
    )
    stamp = files.digest(sorted(imported_sources(job).values()), outline.steps)
    facts = replace(describing.facts_of_model(outline.model), stamp=stamp, unit="tokens" if largest else "examples")
    seen = [length for step in lengths for length in step]
    found = Survey(
        script,
        facts,
        describing.path_of(outline.model),
        describing.adapter_of(outline.model),
        Lengths(fmean(seen), max(seen)),
        script.largest_batch_tokens,
        [*advice_on_autocast(script.precision), *notes],
        prefix_gain(steps[0], False),
        has_dropout(outline.model),
    )
    describing.predict_winner(outline, found, job.cell.limit_gb)
    return found

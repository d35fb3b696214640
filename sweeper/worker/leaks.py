"""The proof that packed examples stay apart, on the cell's own kernels."""

import torch

from sweeper.records.examples import Example
from sweeper.setups.precision import compute_dtype
from sweeper.setups.recipe import Recipe
from sweeper.setups.varlen import CUDNN_SHORTEST
from sweeper.worker.check import without_dropout

# Long enough for every kernel to take part, and no multiple of any tile's size.
LENGTHS = (CUDNN_SHORTEST + 53, 149, 67)
# What is apart is computed from the same numbers in the same order. But an expert's batch changes with its
# neighbours' routing, and with it the rounding.
EXACT, ROUNDINGS = 1e-7, 4


def leak(recipe: Recipe, examples: list[Example], has_experts: bool) -> str | None:
    """Change each example of a row in turn, and see whether another's losses move."""
    longest_first = sorted(examples, key=len, reverse=True)
    row = [Example.all_labelled(example.ids[:length]) for example, length in zip(longest_first, LENGTHS, strict=False)]
    rounding = ROUNDINGS * torch.finfo(compute_dtype(recipe.setup.precision)).eps
    before = _losses(recipe, row)
    for changed, example in enumerate(row):
        other = Example((example.ids + 1) % (example.ids.max() + 2) // 2, example.labelled)
        after = _losses(recipe, [*row[:changed], other, *row[changed + 1 :]])
        for index, (was, now) in enumerate(zip(before, after, strict=True)):
            moved = ((now - was).norm() / was.norm()).item()
            if index != changed and moved > (rounding if has_experts else EXACT):
                return f"packed examples leak: changing one moved its neighbour's losses by {moved:.2g}"
    return None


def _losses(recipe: Recipe, row: list[Example]) -> tuple[torch.Tensor, ...]:
    # With gradients on, or compiled layers would run other code than they train with.
    with without_dropout(recipe.model):
        terms = recipe.loss(row, 1, detailed=True).terms
    assert terms is not None
    return terms.split([example.labels for example in row])

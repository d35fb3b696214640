"""The batches of a user's data loader: fetching them in the same order in every process, and sizing them."""

from collections.abc import Generator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

from accelerate.utils import send_to_device
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import set_seed

from sweeper.loops.sizes import row_lengths, token_shapes
from sweeper.loops.trainer.overheads import leaving_on_host
from sweeper.records import Item
from sweeper.runtime import ranks
from sweeper.workloads.digest import digest


@dataclass(eq=False)
class Batch:
    """One batch of the trainer's, on the host. Without token ids in it, its examples count as one token each.

    In a cell of several ranks, a fetched batch has this rank's inputs and the sizes of all, so that all choose alike.
    """

    inputs: Any
    lengths: list[int]  # of its rows, without padding
    shapes: tuple[tuple[int, int], ...]  # of its tensors of token ids
    numbers: int  # in all of its tensors

    labels = 1  # the trainer scales its own loss, so to a `Loop` a batch is one term

    @classmethod
    def of(cls, inputs: Any) -> Self:
        numbers = sum(leaf.numel() for leaf in _leaves(inputs) if isinstance(leaf, Tensor))
        return cls(inputs, row_lengths(inputs) or [1] * _rows(inputs), tuple(token_shapes(inputs)), numbers)

    def with_other_ranks(self) -> Self:
        lengths, shapes, numbers = zip(*ranks.gather((self.lengths, self.shapes, self.numbers)), strict=True)
        return type(self)(self.inputs, [*chain(*lengths)], (*chain(*shapes),), sum(numbers))

    def __len__(self) -> int:
        return max(1, sum(self.lengths))

    @property
    def padded(self) -> int:
        """The number of tokens, with the padding."""
        return sum(rows * width for rows, width in self.shapes) or len(self)

    @property
    def has_padding(self) -> bool:
        return self.padded > len(self)

    @property
    def size(self) -> tuple[int, int]:
        """A key that orders batches by their need of memory: tokens first, and then pixels, labels and the like."""
        return self.padded, self.numbers

    def as_item(self, index: int) -> Item:
        return Item(index, len(self), self.labels, digest(ranks.gather(digest(self.inputs))))


def fetch(loader: Any, seed: int) -> Generator[Batch, None, None]:
    """The batches of the first epoch. The seed is for a collator that draws random numbers, as masking does."""
    set_seed(seed)
    if hasattr(loader, "set_epoch"):
        loader.set_epoch(0)
    with leaving_on_host(loader):
        for inputs in loader:
            yield Batch.of(send_to_device(inputs, "cpu")).with_other_ranks()


def _leaves(inputs: Any) -> list[Any]:
    return tree_leaves(dict(inputs) if isinstance(inputs, Mapping) else inputs)


def _rows(inputs: Any) -> int:
    first = next(iter(inputs.values()), ()) if isinstance(inputs, Mapping) else inputs
    tensors = (len(leaf) for leaf in _leaves(inputs) if isinstance(leaf, Tensor) and leaf.ndim)
    return next(tensors, None) or (len(first) if isinstance(first, list | tuple) else 1)

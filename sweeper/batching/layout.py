"""The layout of a batch: which of its positions belong to which sequence, and which are padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from sweeper.batching import prefixes
from sweeper.kernels.host_values import on_host

BOUNDARY_KEYS = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}  # position_ids say the same

Indices = NDArray[np.int64]


class NotUnderstood(Exception):
    """A batch cannot be rearranged with certainty. The message says why."""


@dataclass(frozen=True, eq=False)
class Layout:
    shape: tuple[int, int]  # rows and columns
    sequences: list[Indices]  # the indices of each sequence's tokens in the flattened batch; a shared one is in several
    positions: Indices  # the position id at each index of the flattened batch
    packed: bool = False  # a row may hold several sequences, which only their positions mark

    @classmethod
    def padded(cls, lengths: Sequence[int]) -> Self:
        """One sequence in each row, with padding on the right."""
        width = max(lengths)
        sequences = [row * width + np.arange(length) for row, length in enumerate(lengths)]
        return cls((len(lengths), width), sequences, np.tile(np.arange(width), len(lengths)))

    @classmethod
    def in_one_row(cls, positions: Sequence[Indices]) -> Self:
        """Sequences with these position ids, one after the other."""
        ends = np.cumsum([len(each) for each in positions])
        tokens = int(ends[-1])
        return cls((1, tokens), np.split(np.arange(tokens), ends[:-1]), np.concatenate(positions), packed=True)

    @classmethod
    def of_paths(cls, paths: list[Indices], positions: Sequence[Indices]) -> Self:
        """Sequences that share their first tokens, in one row. See `prefixes.paths`."""
        tokens = np.concatenate(paths)
        row = np.zeros(tokens.max() + 1, np.int64)
        row[tokens] = np.concatenate(positions)
        return cls((1, len(row)), paths, row, packed=True)

    @classmethod
    def of_lengths(cls, lengths: Sequence[int], packed: bool) -> Self:
        if packed:
            return cls.in_one_row([np.arange(length) for length in lengths])
        return cls.padded(lengths)

    @classmethod
    def read(cls, like: Tensor, mask: Any, position_ids: Any) -> Self:
        """The layout of a batch that someone else has collated. `like` is one of its per-token tensors.

        As in transformers, a mask makes each row one sequence. Without one, a sequence starts where positions jump.
        """
        rows, width = shape = like.shape[0], like.shape[1]
        for name, value in (("attention_mask", mask), ("position_ids", position_ids)):
            if value is not None and not (isinstance(value, Tensor) and value.shape in (shape, (1, width))):
                raise NotUnderstood(f"{name} is not one value per token")
        given = np.arange(width) if position_ids is None else on_host(position_ids).numpy()
        positions = np.broadcast_to(given, shape)
        if mask is None:
            starts = np.flatnonzero(np.diff(positions, prepend=positions[:, :1]) != 1)
            sequences = np.split(np.arange(rows * width), starts[1:])
            return cls(shape, sequences, positions.flatten(), packed=len(sequences) > rows)

        real = np.broadcast_to(on_host(mask).double().numpy(), shape)
        sequences = [np.flatnonzero(row) + index * width for index, row in enumerate(real)]
        unbroken = all(len(each) and each[-1] - each[0] < len(each) for each in sequences)
        if not (unbroken and np.isin(real, (0, 1)).all()):
            raise NotUnderstood("attention_mask hides more than the padding at the ends of rows")
        return cls(shape, sequences, positions.flatten())

    @property
    def size(self) -> int:
        """The number of positions, padding included."""
        return self.shape[0] * self.shape[1]

    @property
    def lengths(self) -> list[int]:
        return [len(sequence) for sequence in self.sequences]

    @cached_property
    def tokens(self) -> Indices:
        """The indices of all real tokens, sequence by sequence."""
        return np.concatenate(self.sequences)

    def branches(self) -> tuple[list[int], list[Indices]]:
        """For a layout of one row, return how many tokens each sequence adds to it, and that sequence.

        Those that add none are left out.
        """
        ends = np.maximum.accumulate([sequence[-1] + 1 for sequence in self.sequences])
        added = np.diff(ends, prepend=0).tolist()
        return list(filter(None, added)), list(compress(self.sequences, added))

    @property
    def has_padding(self) -> bool:
        return len(self.tokens) < self.size

    @property
    def counts_from_zero(self) -> bool:
        """Whether every sequence has the position ids 0, 1, 2 and so on."""
        return all((self.positions[each] == np.arange(len(each))).all() for each in self.sequences)

    def mask(self) -> Indices:
        return self.fill([np.ones(length, np.int64) for length in self.lengths])

    def fill(self, values: Sequence[NDArray[Any]], padding: int = 0) -> NDArray[Any]:
        """An array of this shape that holds each sequence's values."""
        flat = np.concatenate(values)
        filled = np.full(self.size, padding, flat.dtype)
        filled[self.tokens] = flat
        return filled.reshape(self.shape)

    def without_padding(self, tokens: NDArray[Any] | None = None) -> tuple[Self, Indices]:
        """The same sequences in one row, and for each of that row's `tokens`, its index in this layout.

        Given `tokens`, one row for each index of the flattened batch, sequences share the beginnings that are alike.
        """
        longest_first = sorted(self.sequences, key=len, reverse=True)  # cuDNN takes the leading ones
        positions = [self.positions[each] for each in longest_first]
        if tokens is None:
            return self.in_one_row(positions), np.concatenate(longest_first)
        tokens = np.column_stack([tokens, self.positions])
        paths = prefixes.paths([tokens[each] for each in longest_first])
        return self.of_paths(paths, positions), np.concatenate(longest_first)


def is_per_token(output: Tensor, layout: Layout) -> bool:
    """Whether a tensor has a row for each position of the batch, under one leading dimension or two."""
    return output.shape[:2] == layout.shape or output.shape[:1] == (layout.size,)

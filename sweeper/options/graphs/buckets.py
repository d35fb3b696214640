"""Packed rows in the few fixed shapes that CUDA graphs need.

A row is filled up to its bucket with more sequences, whose outputs are dropped.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_flatten

from sweeper.errors import Unsupported
from sweeper.kernels.varlen import BOUNDS, DeviceBounds, Keys, placeholder_mask, to_device
from sweeper.models.attention import VARLEN

SMALLEST_BUCKET = 128
BUCKETS_PER_DOUBLING = 8


def bucket(tokens: int) -> int:
    """The size that a row is filled up to: by at most an eighth, or 127 tokens."""
    step = max(SMALLEST_BUCKET, power_of_two(tokens) // (2 * BUCKETS_PER_DOUBLING))
    return tokens + -tokens % step


def fillers(size: int, longest: int) -> int:
    """The most sequences that fill a row up to this bucket. They are short, since attention's cost is quadratic."""
    return math.ceil(max(SMALLEST_BUCKET, size // BUCKETS_PER_DOUBLING) / longest)


def power_of_two(number: int) -> int:
    """The least that is not below this number."""
    return 1 << (number - 1).bit_length()


@dataclass
class Row:
    """The keywords of a forward pass over one packed row."""

    lengths: list[int]
    per_token: dict[str, Tensor]
    constants: dict[str, Any]
    paths: list[NDArray[np.int64]] | None = None  # as in `Bounds`

    @classmethod
    def of(cls, keywords: dict[str, Any]) -> "Row":
        row = cls(keywords[BOUNDS].lengths, {}, {}, keywords[BOUNDS].paths)
        for key in sorted(keywords.keys() - {BOUNDS, "attention_mask"}):
            value = keywords[key]
            if isinstance(value, Tensor) and value.shape[:2] == (1, row.tokens):
                row.per_token[key] = value
            elif key == VARLEN or isinstance(value, bool | int | float | str | None):
                row.constants[key] = value
            else:
                raise Unsupported(f"the backbone's input `{key}` is neither a constant nor one value per token")
        return row

    @property
    def tokens(self) -> int:
        return sum(self.lengths)

    @property
    def kind(self) -> tuple[Any, ...]:
        """All but the row's size that decides what is computed."""
        tensors = ((key, each.shape[2:], each.dtype, each.requires_grad) for key, each in self.per_token.items())
        autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
        modes = autocast, torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return *tensors, *self.constants.items(), *modes, self.paths is None

    @property
    def shared_keys(self) -> int:
        """How many more keys its sequences gather than it has tokens."""
        return sum(map(len, self.paths)) - self.tokens if self.paths else 0

    @property
    def longest_example(self) -> int:
        return max(map(len, self.paths)) if self.paths else max(self.lengths)

    def cut(self, tokens: int) -> "Row":
        """The row's first tokens, as two sequences."""
        kept = {
            key: each[:, :tokens].detach().requires_grad_(each.requires_grad) for key, each in self.per_token.items()
        }
        tokens = min(tokens, self.tokens)
        first = tokens - tokens // 3
        paths = self.paths and [np.arange(first), np.concatenate([np.arange(first // 2), np.arange(first, tokens)])]
        return replace(self, lengths=[first, tokens - first], per_token=kept, paths=paths)


class SharedKeys(NamedTuple):
    """A graph's limits on the keys that its sequences gather."""

    extra: int  # beyond the row's own tokens
    longest_example: int

    def grown_for(self, row: Row) -> "SharedKeys":
        extra, longest = (power_of_two(max(1, each)) for each in (row.shared_keys, row.longest_example))
        return SharedKeys(max(self.extra, extra), max(self.longest_example, longest))


@dataclass
class Pass:
    """The backbone as a function of `tensors`, for rows of one kind and bucket, and within these limits."""

    forward: Callable[..., Any]
    keys: list[str]
    constants: dict[str, Any]
    size: int
    sequences: int
    longest: int
    shared: SharedKeys | None = None  # if sequences share prefixes
    structure: Any = None  # of the backbone's output

    def takes(self, row: Row) -> bool:
        sequences = len(row.lengths) + fillers(self.size, self.longest)
        has_keys = not self.shared or self.shared.grown_for(row) == self.shared
        return sequences <= self.sequences and max(row.lengths) <= self.longest and has_keys

    def tensors(self, row: Row) -> list[Tensor]:
        """The offsets of the row's sequences, of the fillers and of empty ones; any keys'; and the filled inputs."""
        given = list(row.per_token.values())
        ends = np.cumsum([0, *row.lengths, *[self.longest] * (self.sequences - len(row.lengths))]).clip(max=self.size)
        arrays = [ends.astype(np.int32)]
        if self.shared and row.paths:
            paths = [*row.paths, *starmap(np.arange, pairwise(ends[len(row.paths) :]))]
            unused = np.full(self.shared.extra - row.shared_keys, self.size)
            arrays += [np.cumsum([0, *map(len, paths)], dtype=np.int32), np.concatenate([*paths, unused])]
        filled = (F.pad(each, (0, 0) * (each.ndim - 2) + (0, self.size - row.tokens)) for each in given)
        return [*(to_device(array, given[0].device) for array in arrays), *filled]

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        offsets, *per_token = tensors
        keys = None
        if self.shared:
            key_offsets, index, *per_token = per_token
            longest = max(self.longest, self.shared.longest_example)
            keys = Keys(DeviceBounds(key_offsets, longest, len(index)), index)
        keywords = self.constants | dict(zip(self.keys, per_token, strict=True))
        keywords |= {
            BOUNDS: DeviceBounds(offsets, self.longest, self.size, keys),
            "attention_mask": placeholder_mask(self.size, offsets.device),
        }
        # A cached cast of a weight would be computed outside the graph, once.
        with torch.autocast("cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False):
            outputs, self.structure = tree_flatten(self.forward(**keywords))
        if not all(isinstance(each, Tensor) and each.shape[:2] == (1, self.size) for each in outputs):
            raise Unsupported("the backbone returns more than one value per token")
        return outputs

"""Packed rows in the few fixed shapes that CUDA graphs need.

A row is filled up to its bucket with more sequences, whose outputs are dropped.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_flatten

from sweeper.errors import Unsupported
from sweeper.kernels.varlen import BOUNDS, DeviceBounds, placeholder_mask, to_device
from sweeper.models.attention import VARLEN

SMALLEST_BUCKET, BUCKETS_PER_DOUBLING = 128, 8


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

    @classmethod
    def of(cls, keywords: dict[str, Any]) -> "Row":
        row = cls(keywords[BOUNDS].lengths, {}, {})
        for key in sorted(keywords.keys() - {BOUNDS, "attention_mask"}):
            if isinstance(value := keywords[key], Tensor) and value.shape[:2] == (1, row.tokens):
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
        return *tensors, *self.constants.items(), autocast, torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    def cut(self, tokens: int) -> "Row":
        """Its first tokens, as two sequences."""
        kept = {
            key: each[:, :tokens].detach().requires_grad_(each.requires_grad) for key, each in self.per_token.items()
        }
        tokens = min(tokens, self.tokens)
        return replace(self, lengths=[tokens - tokens // 3, tokens // 3], per_token=kept)


@dataclass
class Pass:
    """The backbone as a function of `tensors`, for rows of one kind and bucket, and within these limits."""

    forward: Callable[..., Any]
    keys: list[str]
    constants: dict[str, Any]
    size: int
    sequences: int
    longest: int
    structure: Any = None  # of the backbone's output

    def takes(self, row: Row) -> bool:
        sequences = len(row.lengths) + fillers(self.size, self.longest)
        return sequences <= self.sequences and max(row.lengths) <= self.longest

    def tensors(self, row: Row) -> list[Tensor]:
        """The offsets of the row's sequences, of the fillers and of empty ones; and the filled inputs."""
        given = list(row.per_token.values())
        ends = np.cumsum([0, *row.lengths, *[self.longest] * (self.sequences - len(row.lengths))])
        filled = (F.pad(each, (0, 0) * (each.ndim - 2) + (0, self.size - row.tokens)) for each in given)
        return [to_device(np.minimum(ends, self.size).astype(np.int32), given[0].device), *filled]

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        offsets, *per_token = tensors
        keywords = self.constants | dict(zip(self.keys, per_token, strict=True))
        keywords |= {
            BOUNDS: DeviceBounds(offsets, self.longest, self.size),
            "attention_mask": placeholder_mask(self.size, offsets.device),
        }
        # A cached cast of a weight would be computed outside the graph, once.
        with torch.autocast("cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False):
            outputs, self.structure = tree_flatten(self.forward(**keywords))
        if not all(isinstance(each, Tensor) and each.shape[:2] == (1, self.size) for each in outputs):
            raise Unsupported("the backbone returns more than one value per token")
        return outputs

"""Tokenised examples, and the steps that every cell of a workload trains on."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from itertools import pairwise
from typing import Any, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

IGNORED = -100  # the label that transformers leaves out of the loss
ROLLOUT = "rollout/"
COLUMN = "column/"  # starts the name of a precomputed column in the file


@dataclass(eq=False)
class Example:
    ids: NDArray[np.int64]
    labelled: NDArray[np.bool_]  # the tokens to predict; never the first, which nothing precedes

    @classmethod
    def all_labelled(cls, ids: NDArray[np.int64]) -> Self:
        return cls(ids, np.arange(len(ids)) > 0)

    @classmethod
    def from_labels(cls, ids: NDArray[np.int64], labels: NDArray[np.int64]) -> Self:
        """An example from labels as transformers takes them, which never reads the first."""
        if ids.ndim != 1 or ids.shape != labels.shape or ((labels != ids) & (labels != IGNORED))[1:].any():
            raise ValueError(f"the labels must be the ids, unshifted, with {IGNORED} where there is no loss")
        return cls(ids, (labels != IGNORED) & (np.arange(len(ids)) > 0))

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def labels(self) -> int:
        return int(self.labelled.sum())


@dataclass(eq=False)
class Item:
    """Refers to an example of a user's own task, which can be any object, or to a batch of a user's command."""

    index: int
    tokens: int
    labels: int  # the terms that it adds to the loss
    digest: int = 0  # of its content

    def __len__(self) -> int:
        return self.tokens


@dataclass
class Steps:
    """The steps that a workload's cells train on. Each holds `Example`s, or for a user's code, `Item`s."""

    check: list[Any]  # one whole step, with the longest example in it
    later: list[Any]  # a small one, checked after the weights have changed
    timed: list[list[Any]]
    lengths: list[Any]  # a spread of the data set's lengths, from which to build its worst micro-batch
    columns: dict[str, NDArray[Any]] = field(default_factory=dict)  # that a user's trainer precomputed for its data
    rollouts: dict[str, NDArray[Any]] = field(default_factory=dict)  # that it generated, by batch and name

    def to_bytes(self) -> bytes:
        groups = [self.check, self.later, self.lengths, *self.timed]
        examples = [example for group in groups for example in group]
        arrays = {"group_ends": np.cumsum([len(group) for group in groups])}
        if isinstance(examples[0], Item):
            arrays["items"] = np.array(list(map(astuple, examples)), dtype=np.int64)
        else:
            arrays["ids"] = np.concatenate([example.ids for example in examples])
            arrays["labelled"] = np.concatenate([example.labelled for example in examples])
            arrays["example_ends"] = np.cumsum([len(example) for example in examples])
        arrays |= {COLUMN + name: values for name, values in self.columns.items()}
        arrays |= {ROLLOUT + name: values for name, values in self.rollouts.items()}
        return safetensors.numpy.save(arrays)

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        arrays = safetensors.numpy.load(content)
        examples: list[Any]
        if "items" in arrays:
            examples = [Item(*values) for values in arrays["items"].tolist()]
        else:
            cuts = arrays["example_ends"][:-1]
            examples = list(map(Example, np.split(arrays["ids"], cuts), np.split(arrays["labelled"], cuts)))
        check, later, lengths, *timed = (examples[a:b] for a, b in pairwise([0, *arrays["group_ends"].tolist()]))
        return cls(check, later, timed, lengths, _named(arrays, COLUMN), _named(arrays, ROLLOUT))


def _named(arrays: dict[str, NDArray[Any]], prefix: str) -> dict[str, NDArray[Any]]:
    return {key.removeprefix(prefix): values for key, values in sorted(arrays.items()) if key.startswith(prefix)}


def fingerprint(examples: Sequence[Example | Item]) -> str:
    content = [astuple(e) if isinstance(e, Item) else (e.ids.tolist(), e.labelled.tolist()) for e in examples]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]

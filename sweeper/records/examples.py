"""Tokenised examples, and the steps that every cell of a workload trains on."""

import hashlib
import json
from dataclasses import dataclass
from typing import Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray


@dataclass(eq=False)
class Example:
    ids: NDArray[np.int64]
    labelled: NDArray[np.bool_]  # the tokens to predict; never the first, which nothing precedes

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def labels(self) -> int:
        return int(self.labelled.sum())


@dataclass
class Steps:
    check: list[Example]  # one whole step, with the longest example in it
    later: list[Example]  # a small one, checked after the weights have changed
    timed: list[list[Example]]
    lengths: list[Example]  # a spread of the data set's lengths, from which to build its worst micro-batch

    def to_bytes(self) -> bytes:
        groups = [self.check, self.later, self.lengths, *self.timed]
        examples = [example for group in groups for example in group]
        return safetensors.numpy.save(
            {
                "ids": np.concatenate([example.ids for example in examples]),
                "labelled": np.concatenate([example.labelled for example in examples]),
                "example_ends": np.cumsum([len(example) for example in examples]),
                "group_ends": np.cumsum([len(group) for group in groups]),
            }
        )

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        arrays = safetensors.numpy.load(content)
        cuts = arrays["example_ends"][:-1]
        examples = list(map(Example, np.split(arrays["ids"], cuts), np.split(arrays["labelled"], cuts)))
        ends = arrays["group_ends"].tolist()
        check, later, lengths, *timed = (examples[start:end] for start, end in zip([0, *ends], ends, strict=False))
        return cls(check, later, timed, lengths)


def fingerprint(examples: list[Example]) -> str:
    content = json.dumps([(example.ids.tolist(), example.labelled.tolist()) for example in examples])
    return hashlib.sha256(content.encode()).hexdigest()[:16]

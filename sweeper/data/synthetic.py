"""Examples of given lengths, filled with made-up ids."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sweeper.data.decoding import read_lines
from sweeper.data.sources import Place
from sweeper.records.examples import Example

HEADER = "tokens,labelled_last"


@dataclass
class Length:
    tokens: int
    labelled_last: int

    def __len__(self) -> int:
        return self.tokens


def read_lengths(path: Path) -> list[Length]:
    lengths = []
    lines = ((Place(path, number), line) for number, line in enumerate(read_lines(path), start=1) if line.strip())
    for index, (place, line) in enumerate(lines):
        fields = re.split("[,;\t]", line.strip().replace(" ", "").lower())
        if index == 0:
            if ",".join(fields) != HEADER:
                raise place.error(f"expected the header `{HEADER}`.")
        elif len(fields) == 2 and all(map(str.isdecimal, fields)) and int(fields[1]) <= int(fields[0]):
            lengths.append(Length(int(fields[0]), int(fields[1])))
        else:
            raise place.error("expected a number of tokens, and how many of the last ones are labelled.")
    return lengths


def synthesise(lengths: list[Length], vocabulary: int, shrink: int, seed: int) -> list[Example]:
    """Ids follow Zipf's law, as words do."""
    generator = np.random.default_rng(seed)
    cumulative = np.cumsum(1 / np.arange(1, vocabulary + 1))
    examples = []
    for length in lengths:
        tokens = max(2, length.tokens // shrink)
        first_labelled = max(1, tokens + length.labelled_last // -shrink)
        ids = np.searchsorted(cumulative, generator.random(tokens) * cumulative[-1])
        examples.append(Example(ids.astype(np.int64), np.arange(tokens) >= first_labelled))
    return examples

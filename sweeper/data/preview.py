"""What a dry run shows of the examples."""

from itertools import groupby
from statistics import median_low
from typing import Any

from sweeper.records.examples import Example

OPEN, CLOSE = "⟦", "⟧"
PART_CHARACTERS = 160
PARTS = 6


def lengths(shuffled: list[Example], longest: list[Example]) -> str:
    """The longest rows are no fair sample, so they count only towards the maximum."""
    sizes = [len(example) for example in shuffled]
    share = sum(example.labels for example in shuffled) / sum(sizes)
    most = max(map(len, shuffled + longest))
    return f"{min(sizes):,} to {most:,} tokens, median {median_low(sizes):,}, {share:.0%} labelled"


def show(example: Example, tokenizer: Any) -> str:
    """On one line. Without a tokenizer, the ids stand for the text."""
    pairs = zip(example.ids.tolist(), example.labelled.tolist(), strict=True)
    parts = []
    for labelled, run in groupby(pairs, key=lambda pair: pair[1]):
        ids = [token for token, _ in run]
        text = _shorten(tokenizer.decode(ids) if tokenizer else " ".join(map(str, ids)))
        parts.append(f"{OPEN}{text}{CLOSE}" if labelled else text)
    if len(parts) > PARTS:
        parts[PARTS - 2 : -2] = [" … "]
    return ("" if tokenizer else " ").join(parts)


def _shorten(text: str) -> str:
    if len(text) > PART_CHARACTERS:
        text = f"{text[: PART_CHARACTERS // 2]} … {text[-PART_CHARACTERS // 2 :]}"
    # Control characters in the data must not act on the terminal.
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)

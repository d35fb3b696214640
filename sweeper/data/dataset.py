"""Encodes a sample of the data into examples, with notes on what was changed and a preview for dry runs."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, groupby
from statistics import median_low
from typing import Any

from sweeper.config import Workload
from sweeper.data.messages import PARTS
from sweeper.data.reading import Source, read
from sweeper.data.rows import Chat, Completion, Length, Tokens
from sweeper.data.streams import DEFAULT_WINDOW_TOKENS, Passage, Shard, shard_windows, text_windows
from sweeper.data.tokenising import RowTokenizer, synthesise
from sweeper.errors import BadInput
from sweeper.records import Example

__all__ = ["Dataset", "Source", "encode", "read"]

UINT16_IDS = 1 << 16
PREVIEW_CHARACTERS = 160
PREVIEW_PARTS = 6
UNUSUAL_CHARACTERS = {
    "no-break spaces": re.compile("[\u00a0\u2007\u202f]"),
    "curly quotes": re.compile("[\u2018\u2019\u201c\u201d]"),
    "long dashes": re.compile("[\u2013\u2014]"),
    "control characters": re.compile(r"[\x00-\x08\x0e-\x1f]"),
    "stray spaces": re.compile(r"\A | $", re.MULTILINE),
}


@dataclass
class Dataset:
    shuffled: list[Example]
    longest: list[Example]
    notes: list[str]
    preview: list[str]


def encode(source: Source, workload: Workload, tokenizer: Any, vocabulary: int, context: int | None) -> Dataset:
    given = workload.data.max_length
    if given and context and given > context:
        raise BadInput(f"data.max_length={given} is past the model's context of {context} tokens.")
    if given == 1:
        raise BadInput("data.max_length=1 leaves no token to predict. It must be at least 2.")
    if isinstance(source.rows.shuffled[0], Passage | Shard):
        length = given or min(context or DEFAULT_WINDOW_TOKENS, DEFAULT_WINDOW_TOKENS)
        data, count = _encode_stream(source, workload.seed, tokenizer, vocabulary, length)
    else:
        data = _encode_rows(source, workload, tokenizer, vocabulary, given or context)
        count = f"{source.rows.total + source.dropped:,} rows"
    data.notes += _character_notes(source.rows.shuffled + source.rows.longest)
    # The longest rows are not a random sample, so they count only towards the maximum.
    sizes = list(map(len, data.shuffled))
    most = max(map(len, data.shuffled + data.longest))
    share = sum(example.labels for example in data.shuffled) / sum(sizes)
    shown = _show(data.shuffled[0], tokenizer if source.needs_tokenizer else None)
    data.preview = [
        f"{source.name}: {source.container}, holding {source.form}",
        f"{count}: {min(sizes):,} to {most:,} tokens, median {median_low(sizes):,}, {share:.0%} labelled",
        f"An example, with the loss on ⟦this⟧: {shown}",
    ]
    return data


def _encode_rows(source: Source, workload: Workload, tokenizer: Any, vocabulary: int, limit: int | None) -> Dataset:
    rows = [*source.rows.shuffled, *source.rows.longest]
    notes = list(source.notes)
    if isinstance(rows[0], Length):
        examples = synthesise(rows, vocabulary, workload.shrink, workload.seed)
    else:
        tokenise = RowTokenizer(tokenizer, limit)
        examples = [row.example if isinstance(row, Tokens) else tokenise(row) for row in rows]
        notes += tokenise.chats.notes
        for row, example in zip(rows, examples, strict=True):
            _check_vocabulary(example, vocabulary, str(row.where), tokenised=not isinstance(row, Tokens))
    if len(rows) < source.rows.total:
        notes.append(f"Of {source.rows.total:,} rows, {len(rows):,} were used: a sample, and the longest.")

    if limit and (cut := sum(len(example) > limit for example in examples)):
        examples = [Example(example.ids[:limit], example.labelled[:limit]) for example in examples]
        notes.append(f"{cut:,} of {len(rows):,} rows were truncated to {limit:,} tokens.")
    within = f" within its first {limit:,} tokens" if limit else ""
    unlabelled = sum(not example.labels for example in examples)
    if unlabelled:
        notes.append(f"{unlabelled:,} of {len(rows):,} rows were dropped: none has an answer to learn from{within}.")

    sampled = len(source.rows.shuffled)
    shuffled, longest = ([e for e in part if e.labels] for part in (examples[:sampled], examples[sampled:]))
    if not shuffled:
        raise BadInput(f"No row of {source.name} has an answer to learn from{within}.")
    return Dataset(shuffled, longest, notes, [])


def _encode_stream(source: Source, seed: int, tokenizer: Any, vocabulary: int, length: int) -> tuple[Dataset, str]:
    parts = source.rows.shuffled
    notes = []
    tokenised = source.needs_tokenizer
    if tokenised:
        examples, count = text_windows(parts, tokenizer, length, seed)
    else:
        examples, count = shard_windows(parts, length, seed)
        if vocabulary > UINT16_IDS and any(shard.id_bytes == 2 for shard in parts):
            notes.append(
                f"{source.name} holds 16-bit ids, but the model has {vocabulary:,}: "
                "either another tokenizer made it, or its ids above 65,535 were wrapped around."
            )
    if not examples:
        raise BadInput(f"{source.name} holds fewer than two tokens, so there is nothing to predict.")
    for example in examples:
        _check_vocabulary(example, vocabulary, source.name, tokenised=tokenised)
    whole = len(parts) == source.rows.total
    counted = f"{count:,} windows" if whole else f"about {count * source.rows.total // len(parts):,} windows"
    if len(examples) < count or not whole:
        notes.append(f"Of {counted}, a sample of {len(examples):,} was used.")
    return Dataset(examples, [], notes, []), counted


def _check_vocabulary(example: Example, vocabulary: int, where: str, *, tokenised: bool) -> None:
    top = example.ids.max(initial=0)
    if top >= vocabulary:
        if tokenised:
            raise BadInput(f"The tokenizer gives id {top} for {where}, but the model has {vocabulary} ids.")
        raise BadInput(f"{where}: holds id {top}, but the model has {vocabulary} ids. Use the model it was made for.")


def _character_notes(rows: list[Any]) -> list[str]:
    """Name characters that editors and exports leave in text. They are kept, as the user's trainer sees them too."""
    texts = [text for row in rows if isinstance(row, Chat) for text in _texts([row.messages, row.tools])]
    texts += [row.prompt + row.completion for row in rows if isinstance(row, Completion)]
    texts += [row.text.strip(" ") for row in rows if isinstance(row, Passage)]  # a passage can end within a line
    counts = {name: sum(len(each.findall(text)) for text in texts) for name, each in UNUSUAL_CHARACTERS.items()}
    found = [name + (f" ({count:,})" if count > 1 else "") for name, count in counts.items() if count]
    return [f"The text is kept as typed, with its {', '.join(found)}."] if found else []


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key != PARTS]  # the content repeats them
    if isinstance(value, list):
        yield from chain.from_iterable(map(_texts, value))
    elif isinstance(value, str):
        yield value


def _show(example: Example, tokenizer: Any) -> str:
    """Render an example on one line, with its labelled parts in brackets. Without a tokenizer, show the ids."""
    parts = []
    for labelled, run in groupby(range(len(example)), key=lambda index: example.labelled[index]):
        ids = example.ids[list(run)].tolist()
        text = tokenizer.decode(ids) if tokenizer else " ".join(map(str, ids))
        if len(text) > PREVIEW_CHARACTERS:
            text = f"{text[: PREVIEW_CHARACTERS // 2]} … {text[-PREVIEW_CHARACTERS // 2 :]}"
        text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)  # keep control codes off the terminal
        parts.append(f"⟦{text}⟧" if labelled else text)
    if len(parts) > PREVIEW_PARTS:
        parts[PREVIEW_PARTS - 2 : -2] = [" … "]
    return ("" if tokenizer else " ").join(parts)

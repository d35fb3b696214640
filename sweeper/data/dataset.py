"""A data setting's way from file to usable examples, with an account of what was changed on the way."""

from dataclasses import dataclass
from typing import Any

from sweeper.config.workload import Workload
from sweeper.data import preview, windows
from sweeper.data.oddities import oddity_notes
from sweeper.data.passages import Passage
from sweeper.data.reading import Source, read
from sweeper.data.rows import Tokens
from sweeper.data.shards import Shard
from sweeper.data.synthetic import Length, synthesise
from sweeper.data.tokenising import template_notes, tokenise
from sweeper.errors import BadInput
from sweeper.records.examples import Example

__all__ = ["Dataset", "Source", "encode", "read"]

UINT16_IDS = 1 << 16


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
        length = given or min(context or windows.DEFAULT_TOKENS, windows.DEFAULT_TOKENS)
        data, count = _encode_stream(source, workload.seed, tokenizer, vocabulary, length)
    else:
        data = _encode_rows(source, workload, tokenizer, vocabulary, given or context)
        count = f"{source.rows.total + source.dropped:,} rows"
    data.notes += oddity_notes(source.rows.shuffled + source.rows.longest)
    shown = preview.show(data.shuffled[0], tokenizer if source.needs_tokenizer else None)
    data.preview = [
        f"{source.name}: {source.container}, holding {source.form}",
        f"{count}: {preview.lengths(data.shuffled, data.longest)}",
        f"An example, with the loss on {preview.OPEN}this{preview.CLOSE}: {shown}",
    ]
    return data


def _encode_rows(source: Source, workload: Workload, tokenizer: Any, vocabulary: int, limit: int | None) -> Dataset:
    rows = [*source.rows.shuffled, *source.rows.longest]
    notes = source.notes + template_notes(rows, tokenizer)
    if isinstance(rows[0], Length):
        examples = synthesise(rows, vocabulary, workload.shrink, workload.seed)
    else:
        examples = [row.example if isinstance(row, Tokens) else tokenise(row, tokenizer, limit) for row in rows]
        for row, example in zip(rows, examples, strict=True):
            _require_known(example, vocabulary, str(row.place), tokenised=not isinstance(row, Tokens))
    if len(rows) < source.rows.total:
        notes.append(f"Of {source.rows.total:,} rows, {len(rows):,} were used: a sample, and the longest.")

    if limit and (cut := sum(len(example) > limit for example in examples)):
        examples = [Example(example.ids[:limit], example.labelled[:limit]) for example in examples]
        notes.append(f"{cut:,} of {len(rows):,} rows were truncated to {limit:,} tokens.")
    within = f" within its first {limit:,} tokens" if limit else ""
    if unlabelled := sum(not example.labels for example in examples):
        notes.append(f"{unlabelled:,} of {len(rows):,} rows were dropped: none has an answer to learn from{within}.")

    sampled = len(source.rows.shuffled)
    shuffled, longest = ([e for e in part if e.labels] for part in (examples[:sampled], examples[sampled:]))
    if not shuffled:
        raise BadInput(f"No row of {source.name} has an answer to learn from{within}.")
    return Dataset(shuffled, longest, notes, [])


def _encode_stream(source: Source, seed: int, tokenizer: Any, vocabulary: int, length: int) -> tuple[Dataset, str]:
    parts, notes = source.rows.shuffled, []
    tokenised = source.needs_tokenizer
    if tokenised:
        examples, count = windows.text_windows(parts, tokenizer, length, seed)
    else:
        examples, count = windows.shard_windows(parts, length, seed)
        if vocabulary > UINT16_IDS and any(shard.id_bytes == 2 for shard in parts):
            notes.append(
                f"{source.name} holds 16-bit ids, but the model has {vocabulary:,}: "
                "either another tokenizer made it, or its ids above 65,535 were wrapped round."
            )
    if not examples:
        raise BadInput(f"{source.name} holds fewer than two tokens, so there is nothing to predict.")
    for example in examples:
        _require_known(example, vocabulary, source.name, tokenised=tokenised)
    whole = len(parts) == source.rows.total
    counted = f"{count:,} windows" if whole else f"about {count * source.rows.total // len(parts):,} windows"
    if len(examples) < count or not whole:
        notes.append(f"Of {counted}, a sample of {len(examples):,} was used.")
    return Dataset(examples, [], notes, []), counted


def _require_known(example: Example, vocabulary: int, where: str, *, tokenised: bool) -> None:
    if (top := example.ids.max(initial=0)) >= vocabulary:
        if tokenised:
            raise BadInput(f"The tokenizer gives id {top} for {where}, but the model has {vocabulary} ids.")
        raise BadInput(f"{where}: holds id {top}, but the model has {vocabulary} ids. Use the model it was made for.")

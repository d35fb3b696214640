"""A data setting's way from file to usable examples, with an account of what was changed on the way."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweeper.data.rows import Chat, Row, recognise
from sweeper.data.sampling import Sample, sample
from sweeper.data.sources import locate, read_jsonl
from sweeper.data.synthetic import Length, read_lengths, synthesise
from sweeper.data.tokenising import tokenise
from sweeper.errors import BadInput
from sweeper.records.config import Data, Workload
from sweeper.records.examples import Example


@dataclass
class Source:
    """A file that has been read and found sound. That needs no tokenizer, so bad files are refused quickly."""

    path: Path
    rows: Sample[Row] | Sample[Length]

    @property
    def needs_tokenizer(self) -> bool:
        return not isinstance(self.rows.shuffled[0], Length)


@dataclass
class Dataset:
    shuffled: list[Example]
    longest: list[Example]
    notes: list[str]


def read(data: Data, seed: int) -> Source:
    if data.path and not data.lengths:
        path = locate(data.path)
        source = Source(path, sample((recognise(*row) for row in read_jsonl(path)), seed))
    elif data.lengths and not data.path:
        path = locate(data.lengths)
        source = Source(path, sample(read_lengths(path), seed))
    else:
        raise BadInput("Set exactly one of data.path and data.lengths.")
    if not source.rows.total:
        raise BadInput(f"The data file {path} is empty.")
    return source


def encode(source: Source, workload: Workload, tokenizer: Any, vocabulary: int, context: int | None) -> Dataset:
    rows: list[Any] = [*source.rows.shuffled, *source.rows.longest]
    notes = []
    if source.needs_tokenizer:
        examples = [tokenise(row, tokenizer) for row in rows]
        if not tokenizer.chat_template and any(isinstance(row, Chat) for row in rows):
            notes.append("The tokenizer has no chat template, so messages were laid out by a plain one.")
    else:
        examples = synthesise(rows, vocabulary, workload.shrink, workload.seed)
    if (top := max(example.ids.max(initial=0) for example in examples)) >= vocabulary:
        raise BadInput(f"The tokenizer gives id {top} for {source.path}, but the model has {vocabulary} ids.")
    if len(rows) < source.rows.total:
        notes.append(f"Of {source.rows.total:,} rows, {len(rows):,} were used: a sample, and the longest.")

    limit = workload.data.max_length or context
    if limit and context and limit > context:
        raise BadInput(f"data.max_length={limit} is past the model's context of {context} tokens.")
    if limit and (cut := sum(len(example) > limit for example in examples)):
        examples = [Example(example.ids[:limit], example.labelled[:limit]) for example in examples]
        notes.append(f"{cut:,} of {len(rows):,} rows were truncated to {limit:,} tokens.")
    if unlabelled := sum(not example.labels for example in examples):
        notes.append(f"{unlabelled:,} of {len(rows):,} rows were dropped: they have no answer to learn from.")

    sampled = len(source.rows.shuffled)
    shuffled, longest = ([e for e in part if e.labels] for part in (examples[:sampled], examples[sampled:]))
    if not shuffled:
        within = f" within its first {limit:,} tokens" if limit else ""
        raise BadInput(f"No row of {source.path} has an answer to learn from{within}.")
    return Dataset(shuffled, longest, notes)

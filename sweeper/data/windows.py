"""Cutting a stream of tokens, which has no examples of its own, into windows."""

import random
from typing import Any

import numpy as np

from sweeper.data.passages import Passage
from sweeper.data.sampling import MAX_ROWS
from sweeper.data.shards import Shard
from sweeper.records.examples import Example

DEFAULT_TOKENS = 1024
MAX_TOKENS = 2_000_000  # some sixty steps of 32,768 tokens


def shard_windows(shards: list[Shard], length: int, seed: int) -> tuple[list[Example], int]:
    """A shuffled sample, and how many there are in all. Only the sample is read."""
    counts = [_count(shard.tokens, length) for shard in shards]
    chosen = _choose(sum(counts), length, seed)
    windows: dict[int, Example] = {}
    first = 0
    for shard, count in zip(shards, counts, strict=True):
        numbers = sorted(number for number in chosen if first <= number < first + count)
        starts = [(number - first) * length for number in numbers]
        windows.update(zip(numbers, map(Example.all_labelled, shard.read(starts, length)), strict=True))
        first += count
    return [windows[number] for number in chosen], first


def text_windows(passages: list[Passage], tokenizer: Any, length: int, seed: int) -> tuple[list[Example], int]:
    """Each window starts with BOS if the tokenizer's texts do, since such models go astray without it."""
    start = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    pieces = []
    for passage in sorted(passages, key=lambda passage: passage.position):
        ids = tokenizer(passage.text, add_special_tokens=False, verbose=False)["input_ids"]
        pieces.append(np.array(ids + end if passage.ends_file else ids, dtype=np.int32))
    stream, room = np.concatenate(pieces), length - len(start)
    count = -(-len(stream) // room) if start else _count(len(stream), room)
    cuts = (stream[number * room : (number + 1) * room] for number in _choose(count, length, seed))
    return [Example.all_labelled(np.array(start + cut.tolist(), dtype=np.int64)) for cut in cuts], count


def _count(tokens: int, length: int) -> int:
    """A last window of one token has nothing to predict."""
    return tokens // length + (tokens % length > 1)


def _choose(count: int, length: int, seed: int) -> list[int]:
    return random.Random(seed).sample(range(count), min(count, MAX_ROWS, max(1, MAX_TOKENS // length)))

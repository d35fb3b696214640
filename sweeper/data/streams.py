"""Reads plain text and token shards, which have no rows, and cuts them into windows of tokens."""

import os
import random
import statistics
import struct
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from sweeper.data.files import SAVE_AS_UTF8, first_line_with, open_seekable, open_text, read_head
from sweeper.data.sampling import MAX_ROWS
from sweeper.errors import BadInput
from sweeper.records import Example

DEFAULT_WINDOW_TOKENS = 1024
MAX_TOKENS = 2_000_000  # about sixty steps of 32,768 tokens
PASSAGE_CHARACTERS = 16_384  # a few windows, so that a sample draws on about 500 parts of a large file
HEADER_BYTES = 1024
LLMC_LAYOUTS = {20240520: (1, 2), 20240801: (7, 4)}  # magic number -> version, and bytes per id
MIN_WIDE_IDS = 64  # if every second uint16 is below 4 for this many, they are the high halves of uint32 ids


@dataclass
class Passage:
    position: tuple[int, int]  # the index of its file, and its index in that file
    text: str
    ends_file: bool

    def __len__(self) -> int:
        return len(self.text)


def read_passages(paths: list[Path]) -> Iterator[Passage]:
    for number, path in enumerate(paths):
        for index, (text, following) in enumerate(pairwise(chain(_text_pieces(path), [""]))):
            yield Passage((number, index), text if following else text.rstrip(), ends_file=not following)


def _text_pieces(path: Path) -> Iterator[str]:
    remedy = f"{SAVE_AS_UTF8} A file of token ids must end in .bin."
    with open_text(path) as file:
        # Without a byte-order mark the encoding is a guess, and a wrong one gives few ASCII characters.
        if file.encoding.endswith(("-le", "-be")) and statistics.fmean(map(str.isascii, read_head(path))) <= 0.5:
            raise BadInput(f"{path} holds zero bytes and no byte-order mark, so it is not plain text. {remedy}")
        while text := file.read(PASSAGE_CHARACTERS) + file.readline(PASSAGE_CHARACTERS):  # ends on a whole word
            if "\0" in text:
                raise first_line_with("\0", path).error(f"holds a zero byte, so it is not plain text. {remedy}")
            if not text.isspace():
                yield unicodedata.normalize("NFC", text)


@dataclass
class Shard:
    """A file of token ids: llm.c's, which has a header, or nanoGPT's, which has none."""

    path: Path
    form: str
    offset: int
    id_bytes: int
    tokens: int


def open_shard(path: Path) -> Shard:
    with open_seekable(path) as file:
        head = file.read(HEADER_BYTES)
        size = file.seek(0, os.SEEK_END)
    magic, version, tokens = struct.unpack_from("<3i", head.ljust(12, b"\0"))
    if magic in LLMC_LAYOUTS:
        expected, id_bytes = LLMC_LAYOUTS[magic]
        if version != expected:
            raise BadInput(f"{path} is an llm.c shard of version {version}, but its magic number calls for {expected}.")
        if tokens < 0 or size != HEADER_BYTES + tokens * id_bytes:
            promised = f"{tokens:,} ids, which make {HEADER_BYTES + tokens * id_bytes:,}"
            raise BadInput(f"{path} has {size:,} bytes, but its llm.c header promises {promised}. Was it cut short?")
        return Shard(path, f"llm.c (uint{8 * id_bytes})", HEADER_BYTES, id_bytes, tokens)
    if size % 2:
        raise BadInput(f"{path} has no llm.c header and an odd number of bytes, so it does not hold uint16 ids.")
    ids = np.frombuffer(head, "<u2")
    if len(ids) >= MIN_WIDE_IDS and ids[1::2].max() < 4 <= ids[::2].max():
        raise BadInput(
            f"{path} seems to hold ids wider than 16 bits, but a file without a header must be uint16. "
            "Give it llm.c's header for uint32: 256 int32, starting with 20240801, 7 and the count."
        )
    return Shard(path, "nanoGPT (uint16)", 0, 2, size // 2)


def shard_windows(shards: list[Shard], length: int, seed: int) -> tuple[list[Example], int]:
    """Return a random sample of windows, and the total number. Only the sampled windows are read."""
    # A last window of one token has nothing to predict.
    bounds = [0, *accumulate(len(range(0, shard.tokens - 1, length)) for shard in shards)]
    chosen = _choose(bounds[-1], length, seed)
    windows = {}
    for shard, (first, end) in zip(shards, pairwise(bounds), strict=True):
        with open_seekable(shard.path) as file:
            for number in sorted(number for number in chosen if first <= number < end):
                file.seek(shard.offset + (number - first) * length * shard.id_bytes)
                windows[number] = np.frombuffer(file.read(length * shard.id_bytes), f"<u{shard.id_bytes}")
    return [Example.all_labelled(windows[number].astype(np.int64)) for number in chosen], bounds[-1]


def text_windows(passages: list[Passage], tokenizer: Any, length: int, seed: int) -> tuple[list[Example], int]:
    """Like `shard_windows`, for text. Each window starts with BOS if the tokenizer adds one: such models need it."""
    start = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    pieces = []
    for passage in sorted(passages, key=lambda passage: passage.position):
        ids = tokenizer(passage.text, add_special_tokens=False, verbose=False)["input_ids"]
        pieces.append(np.array(ids + end if passage.ends_file else ids, dtype=np.int32))
    stream = np.concatenate(pieces)
    room = length - len(start)
    count = len(range(0, len(start) + len(stream) - 1, room))
    cuts = (stream[number * room : (number + 1) * room] for number in _choose(count, length, seed))
    return [Example.all_labelled(np.array(start + cut.tolist(), dtype=np.int64)) for cut in cuts], count


def _choose(count: int, length: int, seed: int) -> list[int]:
    return random.Random(seed).sample(range(count), min(count, MAX_ROWS, max(1, MAX_TOKENS // length)))

"""Plain text, in pieces that can be sampled."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sweeper.data.decoding import open_text
from sweeper.data.sources import Place

PASSAGE_CHARACTERS = 16_384  # a few windows, so that a sample draws on some 500 places in a large file


@dataclass
class Passage:
    position: tuple[int, int]  # of its file among the shards, and of itself in the file
    text: str
    ends_file: bool

    def __len__(self) -> int:
        return len(self.text)


def read_passages(paths: list[Path]) -> Iterator[Passage]:
    for shard, path in enumerate(paths):
        held = None
        for index, text in enumerate(_pieces(path)):
            if held:
                yield held
            held = Passage((shard, index), text, ends_file=False)
        if held:
            yield Passage(held.position, held.text.rstrip(), ends_file=True)


def _pieces(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        while True:
            line = file.line
            # Finishing the line keeps words whole.
            if not (text := file.read(PASSAGE_CHARACTERS) + file.read(PASSAGE_CHARACTERS, one_line=True)):
                return
            if "\0" in text:
                place = Place(path, line + text.count("\n", 0, text.index("\0")))
                raise place.error("holds a zero byte, so it is not plain text. A file of token ids must end in .bin.")
            if not text.isspace():
                yield unicodedata.normalize("NFC", text)

"""CSV and TSV files, as spreadsheets save them. Every cell is text."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from sweeper.data import decoding
from sweeper.data.forms import Forms, plain
from sweeper.data.sources import Place, suffix

SEPARATORS = ",\t;|"
HEADER_LINES = 30  # room for a title and an export's details
HEADER_CHARACTERS = 100_000


@dataclass
class Header:
    line: int
    text: str
    separator: str

    @property
    def names(self) -> list[str]:
        return next(csv.reader([self.text], delimiter=self.separator, skipinitialspace=True), [])

    @property
    def width(self) -> int:
        return sum(bool(name.strip()) for name in self.names)


def find_header(path: Path, forms: Forms) -> Header | None:
    """The line that names the most columns of a form, which a title above it does not."""
    best, most = None, 0
    candidates = _candidates(path)
    for header in candidates:
        named = max((len(form.required) for form in forms.fitting(header.names)), default=0)
        # Below a header of other names, a cell that says "text" is data.
        above = (other for other in candidates if (other.line, other.separator) == (header.line - 1, header.separator))
        if named > most and not (named == 1 and any(other.width >= header.width > 1 for other in above)):
            best, most = header, named
    return best


def read_table(path: Path, forms: Forms) -> Iterator[tuple[Place, Any]]:
    if not (header := find_header(path, forms)):
        if filled := [header for header in _candidates(path) if header.width]:
            # A title has one cell, and a blank line below it.
            lines = {header.line for header in filled}
            likeliest = min(filled, key=lambda h: (h.width < 2 and h.line + 1 not in lines, h.line, -h.width))
            raise forms.mismatch(Place(path, likeliest.line), filter(None, likeliest.names))
        return
    names = header.names
    forms.require_distinct(Place(path, header.line), names)
    width = max(index for index, name in enumerate(names, start=1) if name.strip())
    for place, cells in _rows(path, header):
        # Shards that were joined repeat their header.
        if not "".join(cells).strip() or (width > 1 and cells[1:] == names[1:] and plain(cells[0]) == plain(names[0])):
            continue
        if len(cells) < width or "".join(cells[len(names) :]).strip():
            raise place.error(
                f"has {len(cells)} cells, but the header on line {header.line} has {width}. "
                f"A cell that holds {header.separator!r} or a line break must be in double quotes."
            )
        yield place, dict(zip(names, cells, strict=False))


def _candidates(path: Path) -> list[Header]:
    csv.field_size_limit(decoding.MAX_LINE_CHARACTERS)
    with decoding.open_text(path) as text:
        lines = text.read(HEADER_CHARACTERS).split("\n")[:HEADER_LINES]
    # A header of one column shows no separator, so the order decides.
    separators = sorted(SEPARATORS, key=lambda separator: suffix(path) == ".tsv" and separator != "\t")
    return [Header(number, line, separator) for number, line in enumerate(lines, start=1) for separator in separators]


def _rows(path: Path, header: Header) -> Iterator[tuple[Place, list[str]]]:
    lines: Iterator[str] = islice(decoding.read_lines(path), header.line, None)
    # Spaces around cells are part of the data, unless the header has them too.
    first, *others = header.text.split(header.separator)
    spaced = bool(others) and all(name.startswith(" ") for name in others)
    if others and others[-1].endswith(" ") and not first.endswith(" "):
        lines = (line.removesuffix("\n").removesuffix(" ") + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=spaced, strict=True)
    place = Place(path, header.line + 1)
    try:
        for cells in reader:
            yield place, cells
            place = Place(path, header.line + reader.line_num + 1)
    except csv.Error as error:
        if "field limit" in str(error):
            raise decoding.too_long(place) from None
        raise place.error(
            f"a cell's quotes do not pair up ({error}). Close the quote, and double each quote inside a quoted cell."
        ) from None

"""Streams the rows of CSV and TSV files, and of tables of example lengths."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from sweeper.data import files
from sweeper.data.files import Location
from sweeper.data.forms import Forms, normalise
from sweeper.data.rows import Length

HEADER_LINES = 30  # room for a title and an export's details


class Header(NamedTuple):
    line: int
    text: str
    separator: str
    names: list[str]
    width: int  # the number of names that are not blank


def find_header(path: Path, forms: Forms) -> Header | None:
    """Find the line and separator that name the most columns of a form. This skips a title above the header."""
    best = None
    most = 0
    candidates = list(_header_candidates(path))
    for header in candidates:
        named = max((len(form.required) for form in forms.matching(header.names)), default=0)
        # Below a header with unknown names, a cell that says "text" is data.
        above = (other for other in candidates if (other.line, other.separator) == (header.line - 1, header.separator))
        if named > most and not (named == 1 and any(other.width >= header.width > 1 for other in above)):
            best = header
            most = named
    return best


def _header_candidates(path: Path) -> Iterator[Header]:
    csv.field_size_limit(files.MAX_LINE_CHARACTERS)
    for number, line in enumerate(files.read_head(path).split("\n")[:HEADER_LINES], start=1):
        # A header of one column shows no separator, so the first of these is taken.
        for separator in "\t,;|" if files.suffix(path) == ".tsv" else ",\t;|":
            names = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            width = sum(bool(name.strip()) for name in names)
            if width:
                yield Header(number, line, separator, names, width)


def read_csv(path: Path, forms: Forms) -> Iterator[tuple[Location, Any]]:
    header = find_header(path, forms)
    if not header:
        files.require_no_zero_byte(path)
        candidates = list(_header_candidates(path))
        if candidates:
            # Report the first line that is not a title. A title has one cell, and a blank line below it.
            lines = {header.line for header in candidates}
            likeliest = min(candidates, key=lambda h: (h.width < 2 and h.line + 1 not in lines, h.line, -h.width))
            raise forms.mismatch(Location(path, likeliest.line), list(filter(None, likeliest.names)))
        return
    names = header.names
    forms.check_columns(Location(path, header.line), names)
    width = max(index for index, name in enumerate(names, start=1) if name.strip())
    for where, cells in _csv_rows(path, header):
        repeats_header = width > 1 and cells[1:] == names[1:] and normalise(cells[0]) == normalise(names[0])
        if repeats_header or not "".join(cells).strip():  # concatenated files repeat their header
            continue
        if len(cells) < width or "".join(cells[len(names) :]).strip():
            raise where.error(
                f"has {len(cells)} cells, but the header on line {header.line} has {width}. "
                f"A cell that holds {header.separator!r} or a line break must be in double quotes."
            )
        yield where, dict(zip(names, cells, strict=False))


def _csv_rows(path: Path, header: Header) -> Iterator[tuple[Location, list[str]]]:
    lines = (line for _, line in islice(files.read_lines(path), header.line, None))
    # Spaces around cells are part of the data, unless the header has them too.
    first, *others = header.text.split(header.separator)
    spaced = bool(others) and all(name.startswith(" ") for name in others)
    if others and others[-1].endswith(" ") and not first.endswith(" "):
        lines = (line.removesuffix("\n").removesuffix(" ") + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=spaced, strict=True)
    where = Location(path, header.line + 1)
    try:
        for cells in reader:
            yield where, cells
            where = Location(path, header.line + reader.line_num + 1)
    except csv.Error as error:
        problem = f"a cell's quotes do not pair up ({error}). Close the quote, and double each quote inside the cell."
        raise where.too_long() if "field limit" in str(error) else where.error(problem) from None


def read_lengths(path: Path) -> Iterator[Length]:
    lines = ((where, line) for where, line in files.read_lines(path) if line.strip())
    for index, (where, line) in enumerate(lines):
        fields = re.split("[,;\t]", line.strip().replace(" ", "").lower())
        if index == 0:
            if ",".join(fields) != "tokens,labelled_last":
                raise where.error("expected the header `tokens,labelled_last`.")
        elif len(fields) == 2 and all(map(str.isdecimal, fields)) and int(fields[1]) <= int(fields[0]):
            yield Length(int(fields[0]), int(fields[1]))
        else:
            raise where.error("expected a number of tokens, and how many of the last ones are labelled.")

"""Streams the rows of a JSON file, which holds either one array or a sequence of objects.

The standard library parses each row. ijson is not used: it reads an unpaired surrogate as "?", and refuses NaN.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sweeper.data import files
from sweeper.data.files import Location

MAX_DEPTH = 64  # a tool's schema within a chat reaches about ten
TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels."
CHUNK_CHARACTERS = 1 << 18
LONGEST_LITERAL = 16  # a row that is cut inside `-Infinity` or an escape fails this close to the cut
NOT_SPACE = re.compile(r"[^\s\ufeff]")  # concatenated files keep their byte-order marks
DECODER = json.JSONDecoder()
# The punctuation of the outer array: (state, character) -> next state.
PUNCTUATION = {("start", "["): "item", ("item", "]"): "end", ("comma", ","): "item", ("comma", "]"): "end"}


def read_json(path: Path, rows_are_arrays: bool = False) -> Iterator[tuple[Location, Any]]:
    text = ""
    at = 0
    line = 1
    state = "sequence" if rows_are_arrays else "start"
    with files.open_text(path) as file:
        while True:
            found = NOT_SPACE.search(text, at)
            start = found.start() if found else len(text)
            line = line + text.count("\n", at, start)
            at = start
            where = Location(path, line)
            if not found:
                text = file.read(CHUNK_CHARACTERS)
                if not text:
                    break
                at = 0
            elif (state, text[at]) in PUNCTUATION:
                state = PUNCTUATION[state, text[at]]
                at = at + 1
            elif state == "comma":
                raise where.error("not valid JSON: expected a comma or `]` after an item of the array.")
            elif state == "end":
                raise where.error("more follows the array. A file holds one array of objects, or one object per line.")
            else:
                try:
                    value, end = DECODER.raw_decode(text, at)
                except json.JSONDecodeError as error:
                    cut = error.msg.startswith("Unterminated") or len(text) - error.pos < LONGEST_LITERAL
                    if cut and len(text) - at > files.MAX_LINE_CHARACTERS:
                        raise where.too_long() from None
                    # Doubling the buffer keeps the retries on a long row linear in its length.
                    if cut and (more := file.read(max(CHUNK_CHARACTERS, len(text) - at))):
                        text = text[at:] + more
                        at = 0
                        continue
                    near = text[max(at, error.pos - 30) : error.pos + 30]
                    raise where.error(f"not valid JSON ({error.msg.removesuffix(' at')}) near {near!r}.") from None
                except RecursionError:
                    raise where.error(TOO_DEEP) from None
                except ValueError:
                    raise where.error("holds a number with thousands of digits. Write it as a string.") from None
                if end - at > files.MAX_LINE_CHARACTERS:
                    raise where.too_long()
                if text.count("[", at, end) + text.count("{", at, end) > MAX_DEPTH:  # quicker than walking the row
                    check_depth(where, value)
                line = line + text.count("\n", at, end)
                at = end
                state = "comma" if state == "item" else "sequence"
                yield where, value
    if state in ("item", "comma"):
        raise where.error("not valid JSON: the array is never closed. Was the file cut short?")


def check_depth(where: Location, value: Any, depth: int = 1) -> None:
    if isinstance(value, dict | list):
        if depth > MAX_DEPTH:
            raise where.error(TOO_DEEP)
        for item in value.values() if isinstance(value, dict) else value:
            check_depth(where, item, depth + 1)

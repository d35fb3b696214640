"""JSON, one value at a time: a value a line, values spread over lines, or the items of one array."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sweeper.data import decoding
from sweeper.data.sources import Place

MAX_DEPTH = 64  # a tool's schema within a chat reaches about ten
CHUNK_CHARACTERS = 1 << 18
LONGEST_WORD = 16  # a value that is cut inside `-Infinity` or an escape fails this near the cut
GAP = re.compile(r"[\s\ufeff]*")  # files that were joined keep their byte-order marks
DECODER = json.JSONDecoder()


def read_json(path: Path) -> Iterator[tuple[Place, Any]]:
    with decoding.open_text(path) as text:
        cursor = _Cursor(text)
        if cursor.peek() != "[":
            while cursor.peek():
                yield cursor.value()
            return
        cursor.step()
        while cursor.peek() not in ("]", ""):
            yield cursor.value()
            if cursor.peek() == ",":
                cursor.step()
            elif cursor.peek() not in ("]", ""):
                raise cursor.place.error("not valid JSON: expected a comma or `]` after an item of the array.")
        if not cursor.peek():
            raise cursor.place.error("not valid JSON: the array is never closed. Was the file cut short?")
        cursor.step()
        if cursor.peek():
            raise cursor.place.error("more follows the array. A file holds one array of objects, or an object a line.")


def parse_cell(place: Place, name: str, value: Any) -> Any:
    """A table can hold a list only as text."""
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value)
    except RecursionError:
        raise _too_deep(place) from None
    except ValueError as error:
        raise place.error(f"`{name}` must be a list, or a list written as JSON, but is other text ({error}).") from None
    require_shallow(place, parsed)
    return parsed


def require_shallow(place: Place, value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nests = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if not nests:
            return
        level = [item for nest in nests for item in nest]
    raise _too_deep(place)


def _too_deep(place: Place) -> Exception:
    return place.error(f"nested deeper than the limit of {MAX_DEPTH} levels.")


class _Cursor:
    """A position in a file of which only the value being read is held."""

    def __init__(self, text: decoding.Text) -> None:
        self._text = text
        self._held = ""
        self._at = 0
        self._line = 1

    @property
    def place(self) -> Place:
        return Place(self._text.path, self._line)

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while True:
            gap = GAP.match(self._held, self._at)
            assert gap
            self._move(gap.end())
            if self._at < len(self._held) or not self._read_more():
                return self._held[self._at : self._at + 1]

    def step(self) -> None:
        self._at += 1

    def value(self) -> tuple[Place, Any]:
        place = self.place
        while True:
            try:
                value, end = DECODER.raw_decode(self._held, self._at)
                break
            except json.JSONDecodeError as error:
                start = max(self._at, error.pos - 30)
                near = self._held[start : error.pos + 30]
                cut = error.msg.startswith("Unterminated") or len(self._held) - error.pos < LONGEST_WORD
                if not (cut and self._read_more()):
                    raise place.error(f"not valid JSON ({error.msg.removesuffix(' at')}) near {near!r}.") from None
            except RecursionError:
                raise _too_deep(place) from None
            except ValueError:
                raise place.error("holds a number with thousands of digits. Write it as a string.") from None
        if end - self._at > decoding.MAX_LINE_CHARACTERS:
            raise decoding.too_long(place)
        # Counting brackets is far quicker than walking the value.
        if self._held.count("[", self._at, end) + self._held.count("{", self._at, end) > MAX_DEPTH:
            require_shallow(place, value)
        self._move(end)
        return place, value

    def _move(self, to: int) -> None:
        self._line += self._held.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        unread = len(self._held) - self._at
        if unread > decoding.MAX_LINE_CHARACTERS:
            raise decoding.too_long(self.place)
        # Doubling keeps the repeated attempts on a long value linear in its length.
        if more := self._text.read(max(CHUNK_CHARACTERS, unread)):
            self._held, self._at = self._held[self._at :] + more, 0
        return bool(more)

"""What an editor or an export leaves in a text. It changes the tokens, and the user's trainer will see it too."""

import re
from collections.abc import Iterator
from typing import Any

from sweeper.data.passages import Passage
from sweeper.data.rows import Chat, Completion

ODDITIES = {
    "no-break spaces": re.compile("[\u00a0\u2007\u202f]"),
    "curly quotes": re.compile("[\u2018\u2019\u201c\u201d]"),
    "control characters": re.compile(r"[\x00-\x08\x0e-\x1f]"),
    "stray spaces": re.compile(r"\A | $", re.MULTILINE),
}


def oddity_notes(rows: list[Any]) -> list[str]:
    texts = [text for row in rows for text in _texts(row)]
    found = [name for name, pattern in ODDITIES.items() if any(map(pattern.search, texts))]
    return [f"The text is kept as typed, with its {', '.join(found)}."] if found else []


def _texts(row: Any) -> Iterator[str]:
    if isinstance(row, Chat):
        yield from (message["content"] for message in row.messages)
    elif isinstance(row, Completion):
        yield row.prompt + row.completion  # a space between the two is meant
    elif isinstance(row, Passage):
        yield row.text.strip(" ")  # it may be cut in the middle of a line

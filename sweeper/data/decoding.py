"""A file's bytes and text, however it was compressed, encoded and ended its lines."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from sweeper.data.sources import Place
from sweeper.errors import BadInput

MAX_LINE_CHARACTERS = 16_000_000  # several million tokens: past any model's context
GZIP = b"\x1f\x8b\x08"
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as file:
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if file.peek().startswith(GZIP) else file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise BadInput(f"The gzip file {path} is damaged or cut short: {error}.") from error
    except OSError as error:
        raise BadInput(f"The data file {path} cannot be read: {error.strerror or error}.") from error


class Text:
    """Counts the lines it hands out, so that a bad byte can be placed."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self.path = path
        self.line = 1
        encoding = _encoding(file.read(512))
        file.seek(0)
        self._name = encoding[:6].upper().rstrip("-")
        errors = "surrogateescape" if encoding == "utf-8-sig" else "surrogatepass"
        self._file = io.TextIOWrapper(file, encoding, errors)

    def read(self, characters: int, *, one_line: bool = False) -> str:
        try:
            text = self._file.readline(characters) if one_line else self._file.read(characters)
            if not text.isascii():
                text.encode()
        except UnicodeDecodeError as error:
            raise BadInput(f"{self.path} is not {self._name} ({error.reason}). Save the file as UTF-8.") from None
        except UnicodeEncodeError as error:
            place = Place(self.path, self.line + error.object.count("\n", 0, error.start))
            raise place.error(f"holds a byte that is not {self._name}. Save the file as UTF-8.") from None
        self.line += text.count("\n")
        return text


@contextmanager
def open_text(path: Path) -> Iterator[Text]:
    with open_bytes(path) as file:
        yield Text(path, file)


def read_lines(path: Path) -> Iterator[str]:
    with open_text(path) as text:
        number = 1
        while line := text.read(MAX_LINE_CHARACTERS + 1, one_line=True):
            if len(line) > MAX_LINE_CHARACTERS:
                raise too_long(Place(path, number))
            yield line
            number += 1


def too_long(place: Place) -> BadInput:
    return place.error(f"longer than the limit of {MAX_LINE_CHARACTERS:,} characters.")


def _encoding(head: bytes) -> str:
    for mark, encoding in MARKS.items():
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of each ASCII character.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8 + 4 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"

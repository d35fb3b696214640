"""Finds the files that a data setting names, and opens them as bytes or text."""

import codecs
import glob
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple, cast

from sweeper.errors import BadInput, unknown

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".parquet", ".bin", ".txt", ".md")
METADATA_FILES = ("readme", "license", "licence", "dataset_info", "dataset_infos", "dataset_dict")
MAX_LINE_CHARACTERS = 16_000_000  # several million tokens, which is past any model's context
HEAD_CHARACTERS = 100_000
BAD_BYTE = "\udc80"  # a lone surrogate, which valid text never decodes to
codecs.register_error("sweeper.bad_byte", lambda error: (BAD_BYTE, cast(UnicodeDecodeError, error).end))


class Location(NamedTuple):
    """A line or row of the data, for error messages."""

    origin: Path | str
    number: int
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.origin}, {self.unit} {self.number}"

    def error(self, problem: str) -> BadInput:
        # The problem can quote half of a surrogate pair, which could not be printed.
        return BadInput(f"{self}: {problem}".encode(errors="backslashreplace").decode())

    def too_long(self) -> BadInput:
        return self.error(f"longer than the limit of {MAX_LINE_CHARACTERS:,} characters.")


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def find_files(name: str) -> list[Path]:
    """Expand a file, folder, pattern or `bundled:NAME`. Paths are sorted, since listings differ between machines."""
    if name.startswith("bundled:"):
        bundled = {path.name: path for path in sorted((Path(__file__).parent / "bundled").iterdir())}
        if (wanted := name.removeprefix("bundled:")) not in bundled:
            raise unknown("bundled file", wanted, bundled)
        return [bundled[wanted]]
    path = Path(name).expanduser()
    with _explain_read_errors(path):
        if path.is_file():
            return [path]
        if path.is_dir():
            matches = [file for file in path.rglob("*") if _is_data_file(file.relative_to(path))]
            problem = f"The folder {path} holds no data files. Valid endings, also with .gz: {', '.join(SUFFIXES)}."
        elif path.exists():
            raise BadInput(f"The data file {path} is a pipe or a device, which cannot be read twice. Save it first.")
        elif glob.escape(str(path)) == str(path):
            raise BadInput(f"The data file {path} does not exist.")
        else:
            matches = list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207 (patterns can be absolute)
            problem = f"The data file {path} does not exist, and as a pattern it matches no file."
        if paths := sorted(filter(Path.is_file, matches)):
            return paths
    raise BadInput(problem)


def _is_data_file(path: Path) -> bool:
    hidden = any(part.startswith((".", "__")) for part in path.parts)
    return suffix(path) in SUFFIXES and not hidden and path.name.lower().partition(".")[0] not in METADATA_FILES


@contextmanager
def _explain_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise BadInput(f"The gzip file {path} is damaged or cut short: {error}.") from error
    except OSError as error:
        raise BadInput(f"The data file {path} cannot be read: {error.strerror or error}.") from error


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a file, and decompress it if it is gzipped, whatever its name."""
    with _explain_read_errors(path), path.open("rb") as file:
        yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if file.peek().startswith(b"\x1f\x8b\x08") else file


@contextmanager
def open_text(path: Path) -> Iterator[io.TextIOWrapper]:
    """Open a UTF-8, UTF-16 or UTF-32 file. A byte that does not decode is refused with its line number."""
    with open_bytes(path) as file, io.TextIOWrapper(file, json.detect_encoding(file.read(4))) as text:
        text.seek(0)
        try:
            yield text
        except UnicodeDecodeError as error:
            text.seek(0)
            text.reconfigure(errors="sweeper.bad_byte")
            problem = f"holds a byte that is not {error.encoding.upper()}. Save the file as UTF-8."
            raise Location(path, first_line_with(BAD_BYTE, text)).error(problem) from None


def first_line_with(character: str, text: IO[str]) -> int:
    """Search a file from its start, and return the number of the first line that holds `character`."""
    text.seek(0)
    number = 1
    while (piece := text.readline(HEAD_CHARACTERS)) and character not in piece:
        number += piece.endswith("\n")
    return number


def read_head(path: Path) -> str:
    with open_text(path) as text:
        return text.read(HEAD_CHARACTERS)


def read_lines(path: Path) -> Iterator[tuple[Location, str]]:
    with open_text(path) as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS + 1), ""), start=1):
            if len(line.removesuffix("\n")) > MAX_LINE_CHARACTERS:
                raise Location(path, number).too_long()
            yield Location(path, number), line

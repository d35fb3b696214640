"""Finds the files that a data setting names, and opens them as bytes or text."""

import codecs
import glob
import gzip
import io
import json
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple, cast

from sweeper.errors import BadInput, unknown

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
ARROW_SUFFIXES = (".arrow", ".feather")
SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".parquet", *ARROW_SUFFIXES, ".bin", ".txt", ".md")
VALID_ENDINGS = f"Valid endings, also with .gz or .zst: {', '.join(SUFFIXES)}."
METADATA_FILES = re.compile(r"(readme|licen[sc]e|dataset_infos?|dataset_dict)(\..*)?|state\.json|cache-\w+\.arrow")
GZIP = re.compile(rb"\x1f\x8b\x08")
ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")
ARROW_FILE = b"ARROW1"
SAVE_AS_UTF8 = "It may be in another encoding, or in UTF-16 without a byte-order mark. Save the file as UTF-8."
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
    return Path(re.sub(r"\.(gz|zstd?)$", "", path.name.lower())).suffix


def find_files(name: str) -> list[Path]:
    """Expand a file, folder, pattern or `bundled:NAME`. Paths are sorted, since listings differ between machines."""
    if name.startswith("bundled:"):
        bundled = {path.name: path for path in sorted((Path(__file__).parent / "bundled").iterdir())}
        wanted = name.removeprefix("bundled:")
        if wanted not in bundled:
            raise unknown("bundled file", wanted, bundled)
        return [bundled[wanted]]
    path = Path(name).expanduser()
    with _explain_read_errors(path):
        if path.is_file():
            return [path]
        if path.is_dir():
            matches = [file for file in path.rglob("*") if _is_data_file(file.relative_to(path))]
            problem = f"The folder {path} holds no data files. {VALID_ENDINGS}"
        elif path.exists():
            raise BadInput(f"The data file {path} is a pipe or a device, which cannot be read twice. Save it first.")
        elif glob.escape(str(path)) == str(path):
            raise BadInput(f"The data file {path} does not exist.")
        else:
            matches = list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207 (patterns can be absolute)
            problem = f"The data file {path} does not exist, and as a pattern it matches no file."
        paths = sorted(filter(Path.is_file, matches))
        if paths:
            return paths
    raise BadInput(problem)


def _is_data_file(path: Path) -> bool:
    hidden = any(part.startswith((".", "__")) for part in path.parts)
    return suffix(path) in SUFFIXES and not hidden and not METADATA_FILES.fullmatch(path.name.lower())


@contextmanager
def _explain_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise BadInput(f"The gzip file {path} is damaged or cut short: {error}.") from error
    except OSError as error:
        raise BadInput(f"The data file {path} cannot be read: {error.strerror or error}.") from error


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """Open a file to read it from start to end. It is decompressed if it is gzip or zstd, whatever its name."""
    with _explain_read_errors(path), path.open("rb") as file:
        if ZSTD.match(file.peek()):
            import pyarrow  # slow to import

            yield io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))
        else:
            yield io.BufferedReader(gzip.GzipFile(fileobj=file)) if GZIP.match(file.peek()) else file


@contextmanager
def open_seekable(path: Path) -> Iterator[IO[bytes]]:
    """Open a file for random access, for which a compressed one is unpacked to a temporary file."""
    with open_bytes(path) as file:
        if isinstance(file.raw, io.FileIO):
            yield file
            return
        with tempfile.TemporaryFile() as unpacked:
            shutil.copyfileobj(file, unpacked)
            unpacked.seek(0)
            yield unpacked


@contextmanager
def open_text(path: Path, errors: str = "strict") -> Iterator[io.TextIOWrapper]:
    """Open a UTF-8, UTF-16 or UTF-32 file. A byte that does not decode is refused with its line number."""
    with open_bytes(path) as file, io.TextIOWrapper(file, json.detect_encoding(file.peek()[:4]), errors) as text:
        try:
            yield text
        except UnicodeDecodeError as error:
            problem = f"holds a byte that is not {error.encoding.upper()}. {SAVE_AS_UTF8}"
            raise first_line_with(BAD_BYTE, path).error(problem) from None


def first_line_with(character: str, path: Path) -> Location:
    with open_text(path, errors="sweeper.bad_byte") as text:
        number = 1
        while (piece := text.readline(HEAD_CHARACTERS)) and character not in piece:
            number += piece.endswith("\n")
    return Location(path, number)


def require_no_zero_byte(path: Path) -> None:
    """Explain a file that makes no sense as text: in UTF-16, every space and line end has a zero byte."""
    if "\0" in read_head(path):
        raise first_line_with("\0", path).error(f"holds a zero byte. {SAVE_AS_UTF8}")


def read_head(path: Path) -> str:
    with open_text(path) as text:
        return text.read(HEAD_CHARACTERS)


def read_lines(path: Path) -> Iterator[tuple[Location, str]]:
    with open_text(path) as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS + 1), ""), start=1):
            if len(line.removesuffix("\n")) > MAX_LINE_CHARACTERS:
                raise Location(path, number).too_long()
            yield Location(path, number), line

"""Finding a data file, and reading it line by line."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweeper.errors import BadInput

BUNDLED = "bundled:"
MAX_LINE_BYTES = 32_000_000  # several million tokens: past any model's context


@dataclass(frozen=True)
class Place:
    path: Path
    line: int

    def error(self, problem: str) -> BadInput:
        return BadInput(f"{self.path}, line {self.line}: {problem}")


def locate(name: str) -> Path:
    if name.startswith(BUNDLED):
        path = Path(__file__).parent / "bundled" / name.removeprefix(BUNDLED)
    else:
        path = Path(name).expanduser()
    if not path.is_file():
        raise BadInput(f"The data file {path} {'is a folder' if path.is_dir() else 'does not exist'}.")
    return path


def read_lines(path: Path) -> Iterator[tuple[Place, str]]:
    """The lines that are not blank."""
    try:
        with path.open("rb") as file:
            for number, raw in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), b""), start=1):
                place = Place(path, number)
                if len(raw) > MAX_LINE_BYTES:
                    raise place.error(f"longer than the limit of {MAX_LINE_BYTES:,} bytes.")
                try:
                    line = raw.decode("utf-8-sig").strip()
                except UnicodeDecodeError as error:
                    raise place.error(f"byte {error.start + 1} is not UTF-8. Save the file as UTF-8.") from None
                if line:
                    yield place, line
    except OSError as error:
        raise BadInput(f"The data file {path} cannot be read: {error.strerror}.") from error


def read_jsonl(path: Path) -> Iterator[tuple[Place, Any]]:
    for place, line in read_lines(path):
        try:
            yield place, json.loads(line)
        except json.JSONDecodeError as error:
            problem = f"not valid JSON at column {error.colno} ({error.msg.removesuffix(' at')})"
            raise place.error(f"{problem}. Each line must hold one whole JSON object.") from None
        except RecursionError:
            raise place.error("nested too deeply to be an example.") from None

"""Finding the files that a data setting names, and naming a place in one."""

import glob
from dataclasses import dataclass
from pathlib import Path

from sweeper.errors import BadInput, unknown

BUNDLED = "bundled:"
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".parquet", ".bin", ".txt", ".md")
COMPANIONS = ("readme", "license", "licence", "dataset_info", "dataset_infos", "dataset_dict")


@dataclass(frozen=True)
class Place:
    origin: Path | str
    number: int
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.origin}, {self.unit} {self.number}"

    def error(self, problem: str) -> BadInput:
        # The problem can quote half of a surrogate pair, which could not be printed.
        return BadInput(f"{self}: {problem}".encode(errors="backslashreplace").decode())


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def locate(name: str) -> list[Path]:
    """Shards are sorted, since the order of a listing differs between machines."""
    if name.startswith(BUNDLED):
        bundled = {path.name: path for path in sorted((Path(__file__).parent / "bundled").iterdir())}
        if (wanted := name.removeprefix(BUNDLED)) not in bundled:
            raise unknown("bundled file", wanted, bundled)
        return [bundled[wanted]]
    path = Path(name).expanduser()
    try:
        return _files(path)
    except OSError as error:
        raise BadInput(f"The data file {path} cannot be read: {error.strerror}.") from error


def _files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if path.is_dir():
        if shards := sorted(file for file in path.rglob("*") if _is_shard(file.relative_to(path)) and file.is_file()):
            return shards
        raise BadInput(f"The folder {path} holds no data files. Valid endings, also with .gz: {', '.join(SUFFIXES)}.")
    if path.exists():
        raise BadInput(f"The data file {path} is a pipe or a device, which cannot be read twice. Save it as a file.")
    if glob.escape(str(path)) == str(path):
        raise BadInput(f"The data file {path} does not exist.")
    matches = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207 (Path.glob refuses absolute patterns)
    if shards := sorted(match for match in matches if match.is_file()):
        return shards
    raise BadInput(f"The data file {path} does not exist, and as a pattern it matches no file.")


def _is_shard(path: Path) -> bool:
    hidden = any(part.startswith((".", "__")) for part in path.parts)
    return suffix(path) in SUFFIXES and not hidden and path.name.lower().partition(".")[0] not in COMPANIONS

"""Reads and samples the data that a setting names. This needs no tokenizer, so bad files are refused quickly."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

from sweeper.config import Data
from sweeper.data import files
from sweeper.data.files import Location
from sweeper.data.forms import Forms, describe_type, is_blank
from sweeper.data.json_rows import read_json
from sweeper.data.messages import is_turn
from sweeper.data.rows import Chat, Completion, Instruction, Row, has_answer, parse_record
from sweeper.data.sampling import Sample, sample
from sweeper.data.streams import Passage, open_shard, read_passages
from sweeper.data.tables import find_header, read_csv, read_lengths
from sweeper.errors import BadInput, install_advice, summary, unknown

MAX_HUB_ROWS = 100_000  # a Hub data set can hold terabytes
TEXT = "plain text"
SHARD = "token shard"
MAX_NAMED_COLUMNS = 20
SAVED_DATASET = ("state.json", "dataset_info.json")
UNSUPPORTED = {
    rb"PK\x03\x04": "a zip archive, a workbook or a torch file",
    rb"\xd0\xcf\x11\xe0": "an old Office file",
    rb"\xfd7zXZ": "compressed with xz",
    rb"BZh91AY": "compressed with bzip2",
    rb"\x93NUMPY": "a NumPy file",
    rb"%PDF-": "a PDF file",
    rb"(?s).{257}ustar *\x00": "a tar archive",
    rb"version https://git-lfs": "a Git LFS pointer whose data was not fetched",
}


@dataclass
class Source:
    """A sample of data that has been read and validated, but not yet tokenised."""

    name: str
    container: str
    form: str
    rows: Sample[Any]  # of rows, lengths, passages or shards
    dropped: int = 0  # rows without an answer, which were left out before sampling
    notes: list[str] = field(default_factory=list)

    @property
    def needs_tokenizer(self) -> bool:
        return any(isinstance(row, Completion | Chat | Passage) for row in self.rows.shuffled + self.rows.longest)


def read(data: Data, seed: int) -> Source:
    if bool(data.path) == bool(data.lengths):
        raise BadInput("Set exactly one of data.path and data.lengths.")
    name = data.path or data.lengths or ""
    if data.path and name.startswith("hub:"):
        notes: list[str] = []
        source = _sample_rows(name, "Hub data set", _read_hub(name, data, notes), Forms(data.columns), seed)
        source.notes += notes
    elif data.path and not data.subset and (saved := _saved_split(Path(name), data.split)) is not None:
        source = _read_files(name, saved, data, seed)
    elif data.subset or data.split != Data.split:
        others = "data.split is also for a saved DatasetDict"
        raise BadInput(f"data.subset and data.split are for data=hub:ORG/NAME; {others}. For {name}, name the files.")
    elif data.path:
        source = _read_files(name, files.find_files(name), data, seed)
    else:
        lengths = (length for path in files.find_files(name) for length in read_lengths(path))
        source = Source(name, "list of lengths", "synthetic ids", sample(lengths, seed))
    if not source.rows.total:
        raise BadInput(f"The data file {name} is empty.")
    return source


def _read_hub(name: str, data: Data, notes: list[str]) -> Iterator[tuple[Location, Any]]:
    try:
        import datasets
    except ImportError as error:
        raise BadInput(f"{name} needs the `datasets` package. {install_advice('hub')}") from error
    try:
        records = datasets.load_dataset(name.removeprefix("hub:"), data.subset, split=data.split, streaming=True)
        for number, record in enumerate(islice(records, MAX_HUB_ROWS), start=1):
            yield Location(name, number, "row"), {key: _without_nulls(value) for key, value in record.items()}
            if number == MAX_HUB_ROWS:
                notes.append(f"Only the first {MAX_HUB_ROWS:,} rows of {name} were read: longer ones may follow.")
    except Exception as error:  # `datasets` passes on the errors of every format and file system that it uses
        chosen = f"data.split={data.split}" + (f", data.subset={data.subset}" if data.subset else "")
        raise BadInput(f"{name} ({chosen}) cannot be read: {error or type(error).__name__}") from error


def _without_nulls(value: Any) -> Any:
    """`datasets` gives every object the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _saved_split(folder: Path, split: str) -> list[Path] | None:
    """The Arrow files that `save_to_disk` listed for a Dataset, or for this split of a DatasetDict."""
    folder = folder.expanduser()
    try:
        index = folder / "dataset_dict.json"
        if index.is_file():
            if split not in (splits := json.loads(index.read_bytes())["splits"]):
                raise unknown(f"data.split of {folder}:", split, splits)
            folder /= split
        elif split != Data.split or not all((folder / name).is_file() for name in SAVED_DATASET):
            return None
        return [folder / each["filename"] for each in json.loads((folder / "state.json").read_bytes())["_data_files"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BadInput(f"The saved data set {folder} is damaged or incomplete ({summary(error)}).") from error


def _read_files(name: str, paths: list[Path], data: Data, seed: int) -> Source:
    if not paths:
        raise BadInput(f"The data set {name} is empty.")
    forms = Forms(data.columns)
    containers = {path: _identify(path, forms) for path in paths}
    (first, container), *others = containers.items()
    for path, other in others:
        if other != container and {other, container} & {TEXT, SHARD}:
            raise BadInput(
                f"{name} mixes {container} ({first.name}) with {other} ({path.name}). "
                f"Choose one kind with a pattern, such as {first.parent / ('*' + first.suffix)}."
            )
    described = " and ".join(dict.fromkeys(containers.values())) + (f", {len(containers):,} files" if others else "")
    if container not in (TEXT, SHARD):
        readers = (_read_records(path, kind, forms) for path, kind in containers.items())
        return _sample_rows(name, described, chain.from_iterable(readers), forms, seed)
    if data.columns:
        raise BadInput(f"data.columns is set, but {name} was read as {container}, which has no columns.")
    if container == TEXT:
        return Source(name, described, "continuous text", sample(read_passages(list(containers)), seed))
    shards = [shard for shard in map(open_shard, containers) if shard.tokens]
    return Source(name, described, " and ".join(dict.fromkeys(s.form for s in shards)), Sample(shards, [], len(shards)))


def _read_records(path: Path, container: str, forms: Forms) -> Iterator[tuple[Location, Any]]:
    if container in ("Parquet", "Arrow"):
        from sweeper.data.arrow import read_table  # pyarrow is slow to import

        return read_table(path, container, forms)
    return read_csv(path, forms) if container in ("CSV", "TSV") else _read_json(path, forms)


def _read_json(path: Path, forms: Forms) -> Iterator[tuple[Location, Any]]:
    """A row may be a bare list of turns. If the file starts with one, that is no array of all rows."""
    first: Any = next((row for _, row in read_json(path)), None)
    for where, row in read_json(path, rows_are_arrays=is_turn(first) and not forms.matching(first)):
        yield where, {"messages": row} if isinstance(row, list) and any(map(is_turn, row)) else row


def _identify(path: Path, forms: Forms) -> str:
    """Name a file's container, from its content where that is unambiguous and otherwise from its ending."""
    with files.open_bytes(path) as file:
        head = file.read(512)
    for signature, what in UNSUPPORTED.items():
        if re.match(signature, head):
            raise BadInput(f"{path} is {what}. {files.VALID_ENDINGS}")
    ending = files.suffix(path)
    if ending == ".parquet" or head.startswith(b"PAR1\x15"):
        return "Parquet"
    if ending in files.ARROW_SUFFIXES or head.startswith((files.ARROW_FILE, b"\xff" * 4)):
        return "Arrow"
    if ending == ".bin":
        return SHARD
    start = files.read_head(path).lstrip()
    if ending in files.JSON_SUFFIXES or re.match(r'(\[\s*)?\{\s*"', start):
        return "JSON array" if start.startswith("[") else "JSONL"
    header = find_header(path, forms)
    is_table = ending in files.TABLE_SUFFIXES
    # Spreadsheets save tab-separated tables as .txt, but a line of prose can hold the word "text" too.
    if header and (is_table or (header.width > 1 and (header.line == 1 or header.separator == "\t"))):
        return "TSV" if header.separator == "\t" else "CSV"
    return "CSV" if is_table else TEXT


def _sample_rows(name: str, container: str, records: Iterable[tuple[Location, Any]], forms: Forms, seed: int) -> Source:
    """Validate every record, and sample those with an answer. The others must not affect which rows are drawn."""
    titles: dict[str, None] = {}
    unused: dict[str, str] = {}
    dropped = 0
    first_dropped = None
    inferred = 0
    alpaca_chats = False

    def answered() -> Iterator[Row]:
        nonlocal dropped, first_dropped, inferred, alpaca_chats
        for where, values in records:
            if not isinstance(values, dict | None):
                raise where.error(f"expected an object, such as one with `text`, but found {describe_type(values)}.")
            if not values or all(map(is_blank, values.values())):
                continue
            for row in parse_record(record := forms.choose(where, values)):
                if has_answer(row):
                    titles[record.form.title] = None
                    inferred += isinstance(row, Chat) and row.roles_inferred
                    alpaca_chats |= isinstance(row, Instruction) and len(row.chat.messages) > 2
                    yield row
                else:
                    dropped = dropped + 1
                    first_dropped = first_dropped or where
            if len(unused) <= MAX_NAMED_COLUMNS:
                unused.update(forms.unused(record, values))

    rows = sample(answered(), seed)
    notes = []
    if dropped and not rows.total:
        raise BadInput(f"No row of {name} has an answer to learn from: each is empty, null or not an assistant's.")
    if alpaca_chats:
        for part in (rows.shuffled, rows.longest):
            part[:] = [row.chat if isinstance(row, Instruction) else row for row in part]
        notes.append("Some rows have `system` or `history`, so all were laid out as chats.")
    of_all = f"of {rows.total + dropped:,} rows"
    if dropped:
        why = f"they have no answer to learn from. The first is {first_dropped}"
        notes.append(f"{dropped:,} {of_all} were dropped: {why}.")
    if inferred:
        notes.append(f"{inferred:,} {of_all} lack a role, which was inferred from the turns.")
    if unused:
        named = [f"`{repr(unused[key].strip()[:60])[1:-1]}`" if key else "one without a name" for key in sorted(unused)]
        more = " and more" if len(named) > MAX_NAMED_COLUMNS else ""
        notes.append(f"Columns that are not used: {', '.join(named[:MAX_NAMED_COLUMNS])}{more}.")
    return Source(name, container, " and ".join(titles), rows, dropped, notes)

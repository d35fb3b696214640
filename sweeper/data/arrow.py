"""Streams the rows of Parquet and Arrow files, through pyarrow."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from sweeper.data import files
from sweeper.data.files import Location
from sweeper.data.forms import Forms
from sweeper.errors import BadInput, summary

BATCH_ROWS = 128
PARQUET_BUFFER_BYTES = 1 << 20  # without a buffer, pyarrow loads a whole row group, which can be the whole file


def read_table(path: Path, container: str, forms: Forms) -> Iterator[tuple[Location, Any]]:
    """Columns that no form needs are not read, and come as nulls."""
    with files.open_seekable(path) as file:
        try:
            schema, batches = (_open_parquet if container == "Parquet" else _open_arrow)(file, forms)
            forms.check_columns(Location(path, 1, "row"), schema.names)
            records = (record for batch in batches for record in _records(batch))
            for number, record in enumerate(records, start=1):
                yield Location(path, number, "row"), dict.fromkeys(schema.names) | record
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise BadInput(f"The {container} file {path} is damaged or cut short ({summary(error)}).") from error


def _open_parquet(file: IO[bytes], forms: Forms) -> tuple[Any, Iterator[Any]]:
    table = pyarrow.parquet.ParquetFile(file, buffer_size=PARQUET_BUFFER_BYTES, pre_buffer=False)
    needed = list(filter(forms.needs, table.schema_arrow.names))
    return table.schema_arrow, table.iter_batches(BATCH_ROWS, columns=needed, use_threads=False)


def _open_arrow(file: IO[bytes], forms: Forms) -> tuple[Any, Iterator[Any]]:
    """Arrow has two layouts: the stream, which `datasets` writes, and the file, which is also called Feather."""
    is_stream = file.read(len(files.ARROW_FILE)) != files.ARROW_FILE
    file.seek(0)
    reader = pyarrow.ipc.open_stream(file) if is_stream else pyarrow.ipc.open_file(file)
    batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
    needed = list(filter(forms.needs, reader.schema.names))
    return reader.schema, (batch.select(needed) for batch in batches)


def _records(batch: Any) -> Iterator[dict[str, Any]]:
    batch.validate(full=True)  # pyarrow trusts the offsets in a file, and would read outside its buffers
    types = {field.name: field.type for field in batch.schema}
    for start in range(0, len(batch), BATCH_ROWS):
        for record in batch.slice(start, BATCH_ROWS).to_pylist():
            yield {name: _as_written(value, types[name]) for name, value in record.items()}


def _as_written(value: Any, kind: Any) -> Any:
    """Undo what Arrow does to JSON: objects gain other rows' keys as nulls, and values of mixed types become text."""
    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if pyarrow.types.is_struct(kind):
        return {key: _as_written(item, kind[key].type) for key, item in value.items() if item is not None}
    if pyarrow.types.is_map(kind):
        return {key: _as_written(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type") and not pyarrow.types.is_primitive(kind.value_type):
        return [_as_written(item, kind.value_type) for item in value]
    return value

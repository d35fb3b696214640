"""Parquet files, a few rows at a time."""

import gzip
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from sweeper.data.decoding import open_bytes
from sweeper.data.forms import Forms, plain
from sweeper.data.sources import Place
from sweeper.errors import BadInput, summary

BATCH_ROWS = 128
BUFFER_BYTES = 1 << 20  # without a buffer, a whole row group is loaded, and that can be the whole file


def read_parquet(path: Path, forms: Forms) -> Iterator[tuple[Place, Any]]:
    import pyarrow  # slow to load, and only this container needs it
    import pyarrow.parquet

    with ExitStack() as stack:
        file = stack.enter_context(open_bytes(path))
        if isinstance(file, gzip.GzipFile):  # Parquet is read out of order, which gzip is very slow at
            unpacked = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, unpacked)
            file = unpacked
        try:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=BUFFER_BYTES, pre_buffer=False)
            names = table.schema_arrow.names
            forms.require_distinct(Place(path, 1, "row"), names)
            if not forms.fitting(names):
                raise forms.mismatch(Place(path, 1, "row"), names)
            used = [name for name in names if plain(name) in forms.names]
            batches = table.iter_batches(BATCH_ROWS, columns=used, use_threads=False)
            for number, record in enumerate((record for batch in batches for record in batch.to_pylist()), start=1):
                yield Place(path, number, "row"), record
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise BadInput(f"The Parquet file {path} is damaged or cut short ({summary(error)}).") from error

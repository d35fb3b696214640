"""Telling how a file stores its data: by its first bytes where they are sure, otherwise by its name."""

import re
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Any

from sweeper.data.decoding import open_bytes, open_text
from sweeper.data.forms import Forms
from sweeper.data.json_values import read_json
from sweeper.data.parquet import read_parquet
from sweeper.data.sources import JSON_SUFFIXES, TABLE_SUFFIXES, Place, suffix
from sweeper.data.tables import find_header, read_table
from sweeper.errors import BadInput


class Container(StrEnum):
    jsonl = "JSONL"
    json = "JSON array"
    csv = "CSV"
    tsv = "TSV"
    parquet = "Parquet"
    text = "plain text"
    tokens = "token shard"


STREAMS = (Container.text, Container.tokens)
FOREIGN = {
    b"PK\x03\x04": "a zip archive, a workbook or a torch file",
    b"\xd0\xcf\x11\xe0": "an old Office file",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"\x93NUMPY": "a NumPy file",
    b"%PDF-": "a PDF file",
    b"ARROW1": "an Arrow file",
    b"\xff\xff\xff\xff": "an Arrow stream",
    b"version https://git-lfs": "a Git LFS pointer whose data was not fetched",
}
JSON_START = re.compile(r'(\[\s*)?\{\s*"')


def identify(path: Path, forms: Forms) -> Container:
    with open_bytes(path) as file:
        head = file.read(512)
    foreign = next((what for magic, what in FOREIGN.items() if head.startswith(magic)), None)
    if foreign or (head[257:262] == b"ustar" and b"\0" in head):
        valid = ", ".join(Container)
        raise BadInput(f"{path} is {foreign or 'a tar archive'}. Valid containers, also gzipped: {valid}.")
    ending = suffix(path)
    if ending == ".parquet" or head.startswith(b"PAR1\x15"):
        return Container.parquet
    if ending == ".bin":
        return Container.tokens
    with open_text(path) as text:
        start = text.read(4096).lstrip()
    if ending in JSON_SUFFIXES or JSON_START.match(start):
        return Container.json if start.startswith("[") else Container.jsonl
    header = find_header(path, forms)
    # Spreadsheets save tab-separated tables as .txt, but a line of prose can hold the word "text" too.
    if header and (ending in TABLE_SUFFIXES or (header.width > 1 and (header.line == 1 or header.separator == "\t"))):
        return Container.tsv if header.separator == "\t" else Container.csv
    return Container.csv if ending in TABLE_SUFFIXES else Container.text


def read_records(path: Path, container: Container, forms: Forms) -> Iterator[tuple[Place, Any]]:
    if container is Container.parquet:
        return read_parquet(path, forms)
    return read_table(path, forms) if container in (Container.csv, Container.tsv) else read_json(path)

"""Files of token ids: llm.c's, which have a header, and nanoGPT's, which are bare."""

import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sweeper.data.decoding import open_bytes
from sweeper.errors import BadInput

HEADER_BYTES = 1024
LAYOUTS = {20240520: (1, 2), 20240801: (7, 4)}  # llm.c's magic number -> its version, and the bytes in an id
WIDE_EVIDENCE = 64  # ids; real text does not alternate with the four lowest ids for this long


@dataclass
class Shard:
    path: Path
    offset: int
    id_bytes: int
    tokens: int

    @property
    def form(self) -> str:
        return f"{'llm.c' if self.offset else 'nanoGPT'} (uint{8 * self.id_bytes})"

    def read(self, starts: list[int], length: int) -> Iterator[NDArray[np.int64]]:
        with open_bytes(self.path) as file:
            for start in starts:
                file.seek(self.offset + start * self.id_bytes)
                yield np.frombuffer(file.read(length * self.id_bytes), f"<u{self.id_bytes}").astype(np.int64)


def open_shard(path: Path) -> Shard:
    with open_bytes(path) as file:
        head = file.read(HEADER_BYTES)
        size = file.seek(0, os.SEEK_END)
    magic, version, tokens = struct.unpack_from("<3i", head.ljust(12, b"\0"))
    if magic not in LAYOUTS:
        return _bare(path, head, size)
    expected, id_bytes = LAYOUTS[magic]
    if version != expected:
        raise BadInput(f"{path} is an llm.c shard of version {version}, but its magic number calls for {expected}.")
    if tokens < 0 or size != HEADER_BYTES + tokens * id_bytes:
        raise BadInput(
            f"{path} has {size:,} bytes, but its llm.c header promises {tokens:,} ids, "
            f"which make {HEADER_BYTES + tokens * id_bytes:,}. Was the file cut short?"
        )
    return Shard(path, HEADER_BYTES, id_bytes, tokens)


def _bare(path: Path, head: bytes, size: int) -> Shard:
    if size % 2:
        raise BadInput(f"{path} has no llm.c header and an odd number of bytes, so it does not hold uint16 ids.")
    ids = np.frombuffer(head, "<u2")
    if len(ids) >= WIDE_EVIDENCE and ids[1::2].max() < 4 <= ids[::2].max():
        raise BadInput(
            f"{path} seems to hold ids wider than 16 bits, but a file without a header must be uint16. "
            "Give it llm.c's header for uint32: 256 int32, starting with 20240801, 7 and the count."
        )
    return Shard(path, 0, 2, size // 2)

"""Read and write records. Writes are atomic, so a killed writer never leaves a partial file."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

import msgspec
import yaml

from sweeper.errors import Damaged

T = TypeVar("T")


def write_bytes(path: Path, content: bytes, private: bool = False) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open_private(draft, "xb") if private else draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with suppress(OSError):
            draft.unlink()


def open_private(path: Path, mode: str) -> IO[bytes]:
    """Open a file. If it is new, only its owner can read it."""
    return open(path, mode, opener=partial(os.open, mode=0o600))


def to_json(record: object) -> str:
    return msgspec.json.format(msgspec.json.encode(record), indent=1).decode() + "\n"


def write(path: Path, record: object) -> None:
    """Write a record as YAML or JSON, by the path's suffix."""
    as_yaml = path.suffix == ".yaml"
    text = yaml.safe_dump(msgspec.to_builtins(record), sort_keys=False) if as_yaml else to_json(record)
    write_bytes(path, text.encode())


def read(path: Path, kind: type[T], migrate: Callable[[Any], Any] | None = None) -> T:
    decode = msgspec.yaml.decode if path.suffix == ".yaml" else msgspec.json.decode
    try:
        content = path.read_bytes()
        return msgspec.convert(migrate(decode(content)), kind) if migrate else decode(content, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Damaged(f"{path} is damaged: {error}") from error


def read_if_there(path: Path, kind: type[T]) -> T | None:
    try:
        return read(path, kind)
    except FileNotFoundError:
        return None


def read_if_intact(path: Path, kind: type[T]) -> T | None:
    """Read a record that can be made again, such as a cache. None if it is missing or damaged."""
    try:
        return read_if_there(path, kind)
    except Damaged:
        return None


def mapped(record: T, change: Callable[[Any], Any]) -> T:
    """The record that `change` makes of this one's lists and dictionaries."""
    before = msgspec.json.decode(msgspec.json.encode(record))
    after = change(before)
    return record if after == before else msgspec.convert(after, type(record))


def digest(*records: object) -> str:
    return hashlib.sha256(msgspec.json.encode(records, order="deterministic")).hexdigest()[:16]


def value_digest(*records: Any) -> str:
    """The same for equal dataclasses. `digest` omits the fields that an older release's file did not have."""
    return digest(*map(asdict, records))


def file_digest(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16] if path.is_file() else None


def flatten(record: object, prefix: str = "") -> dict[str, Any]:
    """A nested record's values, by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in msgspec.to_builtins(record).items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat

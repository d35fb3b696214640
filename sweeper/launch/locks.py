"""Locks that the kernel releases when their holder dies, however it dies."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sweeper.errors import BadInput
from sweeper.records import Folder

# Not $TMPDIR, which differs between users and between jobs: they must all find the same GPU lock.
SHARED = Path("/tmp")


@contextmanager
def opened(path: Path, mode: int = 0o644) -> Iterator[int]:
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW)
    except FileNotFoundError:
        descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_CREAT, mode)
        with suppress(PermissionError):
            os.fchmod(descriptor, mode)  # whatever the umask
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def try_lock(descriptor: int, kind: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def gpu_lock(uuid: str) -> Path:
    return SHARED / f"sweeper-{uuid}.lock"


def for_gpu(uuid: str, half: int | None) -> list[tuple[Path, int]]:
    """The locks, each with its kind, that give a cell a whole GPU or one of its two halves."""
    if half is None:
        return [(gpu_lock(uuid), fcntl.LOCK_EX)]
    return [(gpu_lock(f"{uuid}-half-{half}"), fcntl.LOCK_EX), (gpu_lock(uuid), fcntl.LOCK_SH)]


@contextmanager
def driving(folder: Folder, wait: bool = False) -> Iterator[None]:
    """Hold the folder's lock, so that only one driver plans and submits its cells."""
    with opened(folder.lock) as descriptor:
        if wait:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        elif not try_lock(descriptor):
            raise busy(folder)
        folder.stop.unlink(missing_ok=True)  # it was meant for an earlier driver
        yield


def has_driver(folder: Folder) -> bool:
    with suppress(FileNotFoundError), folder.lock.open() as file:
        return not try_lock(file.fileno(), fcntl.LOCK_SH)
    return False


def busy(folder: Folder) -> BadInput:
    return BadInput(f"A sweep is running in {folder.path}. Wait for it, or: sweeper cancel {folder.path}")

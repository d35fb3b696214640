"""Calling the C library, for the system calls that Python does not wrap."""

import ctypes
import os

LIBC = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: int | bytes | os.PathLike[str] | str | None) -> int:
    """Call a function that takes integers, structures and paths. Raises `OSError` if it fails."""
    converted = [
        ctypes.c_long(each) if isinstance(each, int) else None if each is None else os.fsencode(each)
        for each in arguments
    ]
    result = getattr(LIBC, function)(*converted)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result

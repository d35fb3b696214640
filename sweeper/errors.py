"""Exception types, and helpers that classify other libraries' errors."""

import errno
import warnings
from collections.abc import Iterable
from difflib import get_close_matches


class BadInput(Exception):
    """The user asked for something that cannot be done. Shown without a traceback; the exit status is 2."""


class Damaged(BadInput):
    """A file is cut short, or does not hold the record that it should."""


class SchedulerError(BadInput):
    """SLURM refused a request, or did not answer. Jobs that it already has are left alone."""


class Unsupported(Exception):
    """An option cannot be applied to this model or device. Only its own cell is affected."""


def warn(message: str) -> None:
    """Warn from inside the user's training, without quoting a line of ours that would tell them nothing."""
    with warnings.catch_warnings(action="always"):  # some trainers ignore all warnings, for their libraries' sake
        warnings.warn_explicit(message, UserWarning, "sweeper", 0)


def unknown(what: str, name: str, valid: Iterable[str]) -> BadInput:
    choices = list(valid)
    guess = "".join(f" Did you mean '{match}'?" for match in get_close_matches(name, choices, n=1))
    return BadInput(f"Unknown {what} '{name}'.{guess}\nValid choices: {', '.join(choices)}")


def install_advice(extra: str) -> str:
    """sweeper is installed from its checkout; by its name, pip would find nothing, or someone else's package."""
    return f'In sweeper\'s checkout, run: pip install ".[{extra}]"'


def summary(error: BaseException) -> str:
    """The exception's type and the first line of its message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    # Only torch's GPU allocator has a class for it; the CPU's, cuBLAS, cuDNN and Triton only say so in the message.
    words = ("out of memory", "can't allocate memory", "not enough memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED")
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and any(word in str(error) for word in words)


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def is_access_denied(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EROFS, errno.EACCES, errno.EPERM)

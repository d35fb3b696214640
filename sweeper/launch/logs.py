"""The logs of jobs. They hold whatever the user's code prints, so they are private, and reports take only errors."""

import mmap
import os
import re
from contextlib import suppress
from pathlib import Path

from sweeper.redaction import KNOWN_FORM, known_secrets, redact

TAIL_BYTES = 10_000
# How shells, argparse and Python itself say why they give up.
GIVING_UP = re.compile(
    r"^\S+: (?:.*: )?(?:error: .+|(?:command )?not found|No such file or directory|Permission denied"
    r"|can't open file .+|No module named .+)$",
    re.MULTILINE,
)


def tail(log: Path) -> str:
    with suppress(FileNotFoundError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - TAIL_BYTES))
        return file.read().decode(errors="replace")
    return ""


def since(log: Path, offset: int) -> str:
    with log.open("rb") as file:
        file.seek(offset)
        return file.read().decode(errors="replace")


def last_error(log: Path) -> str | None:
    """The message of a program that failed before it could report to us."""
    found = GIVING_UP.findall(tail(log))
    return redact(found[-1]) if found else None


def redact_in_place(log: Path) -> None:
    """Overwrite a log's secrets through mmap, which needs neither free disk space nor memory for the file."""
    if not log.is_file() or not log.stat().st_size:
        return
    patterns = [re.escape(os.fsencode(secret)) for secret in known_secrets()] + [KNOWN_FORM.encode()]
    with log.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
        for pattern in patterns:
            for start, end in [match.span() for match in re.finditer(pattern, content)]:
                content[start:end] = b"*" * (end - start)

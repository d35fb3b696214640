"""Read the end of a log, and keep the environment's secrets out of written files."""

import mmap
import os
import re
from contextlib import suppress
from pathlib import Path

from sweeper.errors import BadInput

TAIL_LINES = 30
TAIL_BYTES = 6000
SECRET_NAME = re.compile(r"TOKEN(?!IZER)|SECRET|PASSW|CREDENTIAL|_KEY|APIKEY|JWT", re.IGNORECASE)
SHORTEST_SECRET = 8  # shorter values are switches, and would match ordinary text


def tail(log: Path) -> str | None:
    with suppress(FileNotFoundError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - TAIL_BYTES))
        return redact("\n".join(file.read().decode(errors="replace").splitlines()[-TAIL_LINES:])) or None
    return None


def secrets() -> list[str]:
    values = [value for name, value in os.environ.items() if SECRET_NAME.search(name)]
    values += re.findall(r"://[^/:@\s]*:([^/@\s]+)@", " ".join(os.environ.values()))  # in proxy and index URLs
    # A variable such as TOKEN_FILE holds where a secret is, not the secret.
    real = [value for value in values if len(value) >= SHORTEST_SECRET and not os.path.lexists(value)]
    return sorted(real, key=len, reverse=True)


def refuse_secrets(config: str) -> None:
    if redact(config) != config:
        raise BadInput(
            "The configuration holds a secret from the environment, and would be written to the output folder. "
            "Jobs inherit the environment, so leave the secret there."
        )


def redact(text: str) -> str:
    for secret in secrets():
        text = text.replace(secret, "*" * len(secret))
    return text


def redact_in_place(log: Path) -> None:
    """Overwrite a log's secrets through mmap, which needs neither free disk space nor memory for the file."""
    if not log.is_file() or not log.stat().st_size:
        return
    with log.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
        for secret in map(os.fsencode, secrets()):
            at = content.find(secret, 0)
            while at >= 0:
                content[at : at + len(secret)] = b"*" * len(secret)
                at = content.find(secret, at + len(secret))

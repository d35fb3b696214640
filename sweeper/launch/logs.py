"""Read the end of a log, and keep the environment's secrets out of written files."""

import json
import mmap
import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from sweeper.errors import BadInput

TAIL_LINES = 60  # a whole traceback from the user's code, and what that printed before it
TAIL_BYTES = 10_000
SECRET_NAME = re.compile(r"TOKEN(?!IZER)|SECRET|PASSW|CREDENTIAL|_KEY|APIKEY|JWT", re.IGNORECASE)
URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/@\s]+)@")  # as in a proxy's or a package index's address
RANDOM_TEXT = re.compile(r"[A-Za-z\d]{20}|(?=[A-Za-z]*\d)[A-Za-z\d]{12}")  # no word or name: too long, or with digits
SHORTEST_SECRET = 8  # shorter values are switches, and would match ordinary text


def tail(log: Path) -> str | None:
    with suppress(FileNotFoundError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - TAIL_BYTES))
        return redact("\n".join(file.read().decode(errors="replace").splitlines()[-TAIL_LINES:])) or None
    return None


def secrets() -> list[tuple[str, str]]:
    """The environment's secrets, each as a variable's name and the secret in it. The longest comes first."""
    found = [(name, value) for name, value in os.environ.items() if SECRET_NAME.search(name)]
    found += [(name, password) for name, value in os.environ.items() for password in URL_PASSWORD.findall(value)]
    # A variable such as TOKEN_FILE holds where a secret is, not the secret.
    real = [(name, value) for name, value in found if len(value) >= SHORTEST_SECRET and not os.path.lexists(value)]
    return sorted(real, key=lambda pair: -len(pair[1]))


def refuse_secrets(config: str, variables_read: Collection[str]) -> None:
    """Refuse a config, given as JSON, that took a secret from the environment.

    Either it interpolated the variable, or the shell pasted the value in, which shows only as a match that cannot be
    chance. An ordinary word that a variable happens to hold too is no secret.
    """
    for name, secret in secrets():
        spelt = json.dumps(secret, ensure_ascii=False)[1:-1]
        pasted = RANDOM_TEXT.search(secret) or re.search(rf"{re.escape(name)}=\W*{re.escape(spelt)}", config)
        if spelt in config and (name in variables_read or pasted or spelt in URL_PASSWORD.findall(config)):
            raise BadInput(
                f"The configuration holds a secret from the environment ({name}), and would be written to the output "
                "folder. Jobs inherit the environment, so leave the secret there."
            )


def redact(text: str) -> str:
    for _, secret in secrets():
        text = text.replace(secret, "*" * len(secret))
    return text


def redact_in_place(log: Path) -> None:
    """Overwrite a log's secrets through mmap, which needs neither free disk space nor memory for the file."""
    if not log.is_file() or not log.stat().st_size:
        return
    with log.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
        for secret in (os.fsencode(value) for _, value in secrets()):
            at = content.find(secret, 0)
            while at >= 0:
                content[at : at + len(secret)] = b"*" * len(secret)
                at = content.find(secret, at + len(secret))

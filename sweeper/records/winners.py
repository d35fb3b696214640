"""Reading a winner.yaml."""

from dataclasses import replace
from os import PathLike
from pathlib import Path

from sweeper.errors import BadInput
from sweeper.records import files
from sweeper.records.manifest import FORMAT
from sweeper.records.report import Winner
from sweeper.redaction import Vault

WinnerOrPath = Winner | str | PathLike[str]


def load_winner(path: WinnerOrPath) -> Winner:
    """Read a winner.yaml, given its path or the folder that holds it."""
    if isinstance(path, Winner):
        return path
    file = Path(path, "winner.yaml") if Path(path).is_dir() else Path(path)
    if not file.is_file():
        raise BadInput(f"There is no {file}. A sweep of several workloads keeps each winner in workloads/<id>/.")
    winner = files.read(file, Winner)
    if winner.format > FORMAT:
        raise BadInput(f"{file} has format {winner.format}; this release reads {FORMAT}. Upgrade sweeper.")
    vault = Vault()  # an older winner holds its command as it was typed
    return replace(winner, workload=files.mapped(winner.workload, vault.hide))

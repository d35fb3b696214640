"""One module per command."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sweeper.records import Report


@dataclass
class Outcome:
    """What a command that judges a sweep returns, where the others return only an exit status."""

    status: int
    report: "Report"
    folder: Path | None  # a dry run has none

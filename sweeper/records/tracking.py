"""What a tracker has been told of a folder: the content of tracker.json."""

import os
from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta

from sweeper.config import Tracker


@dataclass
class Tracked:
    tracker: Tracker  # of the last attempt
    # Names the sweep in the tracker, wherever its folder moves.
    sweep: Annotated[str, Meta(pattern=r"^[0-9a-f]+$")] = field(default_factory=lambda: os.urandom(6).hex())
    logged: dict[str, str] = field(default_factory=dict)  # by run: a digest of what was sent, and where to
    where: str | None = None  # if the last attempt logged everything
    failure: str | None = None  # or why it did not

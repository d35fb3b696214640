"""What earlier runs have found, kept in the cache so that the same job on the same card does not search again."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sweeper.guard.caches import cache_folder
from sweeper.records import files
from sweeper.records.trainings import Tuned
from sweeper.runtime import ranks


def recall(job: str) -> Tuned | None:
    """Rank 0's, for all ranks."""
    found = None
    with suppress(OSError):
        found = files.read_if_intact(_path(job), Tuned)
    found = ranks.gather(found)[0]
    return found and replace(found, settled=False)  # a longer run may have the time for more trials


def remember(job: str, tuned: Tuned) -> None:
    with suppress(OSError):  # without a cache, the next run searches again
        files.write(_path(job), tuned)


def _path(job: str) -> Path:
    return cache_folder() / "winners" / f"{job}.json"

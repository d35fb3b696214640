"""The process that logs a folder, to the tracker that its tracker.json names."""

import signal
import sys
from importlib import import_module
from pathlib import Path

from sweeper.errors import summary
from sweeper.records import Folder, files
from sweeper.records.tracking import Tracked
from sweeper.redaction import URL_PASSWORD, redact
from sweeper.trackers.runs import runs_of


def main(folder: Folder) -> None:
    """Each run has its own time limit. The alarm ends this process wherever the tracker's library hangs."""
    tracked = files.read(folder.tracked, Tracked)
    tracker = tracked.tracker
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, tracker.timeout_s)
    try:
        for _ in import_module(f"sweeper.trackers.to_{tracker.kind}").log(runs_of(folder), folder, tracked):
            files.write(folder.tracked, tracked)
            signal.setitimer(signal.ITIMER_REAL, tracker.timeout_s)
    except Exception as error:
        tracked.failure = _public(summary(error))
        raise
    finally:
        tracked.where = tracked.where and _public(tracked.where)
        files.write(folder.tracked, tracked)


def _public(text: str) -> str:
    return redact(URL_PASSWORD.sub("://", text))


if __name__ == "__main__":
    main(Folder(Path(sys.argv[1])))

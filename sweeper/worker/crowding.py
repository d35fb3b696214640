"""Whether other work took this process's cores. torch's threads wait for each other, so that can cost a factor of 8."""

import time
from contextlib import suppress
from pathlib import Path

CROWDED = 0.2  # of the time; three busy threads on two cores each wait for a third of it


class Crowding:
    """Since it was made."""

    def __init__(self) -> None:
        self._start, self._before = time.monotonic(), _waited_s()

    def seen(self) -> bool:
        waits = [seconds - self._before.get(thread, 0) for thread, seconds in _waited_s().items()]
        return max(waits, default=0) > CROWDED * (time.monotonic() - self._start)


def _waited_s() -> dict[str, float]:
    """How long each thread has been ready to run, and had no core. Empty if the kernel does not count that."""
    waits = {}
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(FileNotFoundError, ProcessLookupError):  # the thread has just ended
            waits[path.parent.name] = int(path.read_text().split()[1]) / 1e9
    return waits

"""Running a sweep's stages to the end, and waiting for them."""

import time
from typing import Protocol

from sweeper.errors import SchedulerError
from sweeper.launch.progress import Progress
from sweeper.launch.stages import stage
from sweeper.records.folder import Folder
from sweeper.records.manifest import Manifest


class Launcher(Protocol):
    poll_s: float

    def submit(self, cell_ids: list[str]) -> None: ...

    def poll(self) -> set[str]:
        """The cells still queued or running. Every other cell that was started has a result by then."""

    def cancel(self) -> None: ...


def drive(folder: Folder, manifest: Manifest, launcher: Launcher) -> None:
    with Progress(folder, manifest) as progress:
        try:
            _wait(launcher, progress)  # for jobs that outlived an earlier driver
            while cell_ids := stage(folder, manifest):
                launcher.submit(cell_ids)
                progress.expect(cell_ids)
                _wait(launcher, progress)
        except SchedulerError:
            raise
        except BaseException:
            folder.stop.unlink(missing_ok=True)
            launcher.cancel()
            _wait(launcher, progress)
            raise


def _wait(launcher: Launcher, progress: Progress) -> None:
    while in_flight := launcher.poll():
        if progress.folder.stop.exists():
            raise KeyboardInterrupt
        progress.update(in_flight)
        time.sleep(launcher.poll_s)
    progress.update(set())

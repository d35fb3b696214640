"""Running a sweep's stages to the end, and waiting for them."""

import time
from typing import Protocol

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
        except BaseException:
            launcher.cancel()
            _wait(launcher, progress)
            raise


def _wait(launcher: Launcher, progress: Progress) -> None:
    while in_flight := launcher.poll():
        progress.update(in_flight)
        time.sleep(launcher.poll_s)
    progress.update(set())

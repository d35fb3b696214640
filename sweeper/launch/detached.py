"""launcher.detach: a small job follows each stage, and submits the next one or writes the report."""

from functools import partial

from sweeper.errors import SchedulerError
from sweeper.launch import locks
from sweeper.launch.slurm import SlurmLauncher
from sweeper.launch.stages import stage
from sweeper.records.folder import Folder
from sweeper.records.manifest import Manifest
from sweeper.report import outputs


def advance(folder: Folder, manifest: Manifest, launcher: SlurmLauncher) -> int:
    """Submit what comes next, and return how many cells are then in flight."""
    if not launcher.poll():
        launcher.submit(stage(folder, manifest))
    if launcher.record.cells:
        launcher.follow_with(partial(follow_up, launcher.folder))
    return len(launcher.record.cells)


def follow_up(folder: Folder) -> None:
    with locks.driving(folder, wait=True):
        manifest = folder.read_manifest()
        launcher = SlurmLauncher(folder, manifest.settings)
        launcher.record.follow_up = None
        try:
            advance(folder, manifest, launcher)
        except SchedulerError as error:  # some clusters let no compute node submit
            launcher.record.refusal = str(error)
        launcher.save()
        outputs.write(folder, manifest, outputs.build(folder, manifest))

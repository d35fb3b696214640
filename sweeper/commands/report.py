"""`sweeper report`: judge an output folder from its files."""

from pathlib import Path

from sweeper.records.folder import Folder
from sweeper.records.manifest import Manifest
from sweeper.report import outputs, terminal
from sweeper.report.console import console, say


def report(path: str, overrides: list[str]) -> int:
    folder = Folder(Path(path))
    manifest = folder.read_manifest()
    if overrides:
        from sweeper.plan.rejudge import override  # OmegaConf is slow to import

        manifest.settings = override(manifest.settings, overrides, ("select", "check"))
    return conclude(folder, manifest, overrides)


def conclude(folder: Folder, manifest: Manifest, overrides: list[str] | None = None) -> int:
    """Judge the folder, write and print its report, and return the exit status."""
    judged = outputs.build(folder, manifest)
    try:
        outputs.write(folder, manifest, judged)
    except OSError as error:
        say(console(stderr=True), f"Warning: the report's files are not up to date: {error}", "yellow")
    terminal.show(judged, folder.path, overrides or [])
    return 0 if all(workload.winner and not workload.blind for workload in judged.workloads) else 1

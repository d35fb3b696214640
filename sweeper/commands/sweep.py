"""Starting a sweep, and resuming one."""

import signal
from itertools import count
from pathlib import Path

from sweeper.commands.report import conclude
from sweeper.errors import BadInput
from sweeper.launch import gpus, locks, stages
from sweeper.launch.driver import drive
from sweeper.launch.local import LocalLauncher
from sweeper.launch.preparing import prepare
from sweeper.plan import requests
from sweeper.plan.cells import carry_over, plan_study
from sweeper.plan.composer import composing
from sweeper.plan.rejudge import override
from sweeper.records import files
from sweeper.records.examples import Steps
from sweeper.records.folder import Folder
from sweeper.records.manifest import Manifest, Order, Study
from sweeper.report import terminal
from sweeper.report.console import console, say


def sweep(overrides: list[str], config_dir: str | None, dry_run: bool) -> int:
    with composing(config_dir) as composer:
        asked = requests.read(overrides, composer)
        order = Order(asked.requests, asked.settings, str(Path.cwd()), composer.options.presets("model"), dry_run)
    manifest, steps = _plan(order, overrides)
    if dry_run:
        terminal.show_plan(manifest.studies)
        return 0
    folder = _make_folder(asked.folder, asked.dated)
    with locks.driving(folder):
        return _run(folder, manifest, steps, retry_failed=True)


def resume(path: str, overrides: list[str], retry_failed: bool) -> int:
    """Plans again from what was asked, so that a result is kept only if all that it rests on is unchanged."""
    folder = Folder(Path(path))
    earlier = folder.read_manifest()
    settings = override(earlier.settings, overrides, ("select", "check", "launcher"))
    with locks.driving(folder):
        order = Order([study.request for study in earlier.studies], settings, earlier.cwd, [], dry_run=False)
        return _run(folder, *_plan(order, earlier.command), retry_failed)


def _plan(order: Order, command: list[str]) -> tuple[Manifest, dict[str, Steps]]:
    prepared = prepare(order)
    studies: dict[str, Study] = {}
    for request, (facts, _) in zip(order.requests, prepared, strict=True):
        study = plan_study(request, facts, order.settings)
        # Two spellings can turn out to be one workload, such as a default and its value.
        carry_over(study.cells, studies.setdefault(facts.id, study))
    manifest = Manifest(command, order.cwd, order.settings, list(studies.values()))
    return manifest, {facts.id: steps for facts, steps in prepared}


def _run(folder: Folder, manifest: Manifest, steps: dict[str, Steps], retry_failed: bool) -> int:
    if folder.manifest.exists():
        stages.keep_earlier_cells(folder, manifest)
    for workload_id, content in steps.items():
        folder.write_steps(workload_id, content)
    files.write(folder.manifest, manifest)

    jobs_folder = Folder(folder.path.resolve())
    launcher = LocalLauncher(
        jobs_folder, manifest.settings.launcher, gpus.visible(manifest.studies[0].prepared.machine)
    )
    again = stages.UNFINISHED + (stages.FAILED if retry_failed else ())
    stages.reopen(folder, manifest, again, launcher.poll())

    say(console(stderr=True), f"Sweeping into {folder.path}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        drive(folder, manifest, launcher)
    except KeyboardInterrupt:
        conclude(folder, manifest)
        raise
    return conclude(folder, manifest)


def _make_folder(path: Path, dated: bool) -> Folder:
    if "%" in str(path.resolve()):
        raise BadInput(f"The output folder {path.resolve()} has a % in its path, which submitit takes for a pattern.")
    try:
        if dated:  # two sweeps can start in one second
            spares = (path.with_name(f"{path.name}-{n}") if n > 1 else path for n in count(1))
            return Folder(next(spare for spare in spares if _claim(spare)))
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"The output folder {path} cannot be made: {error.strerror}.") from error
    return Folder(path)


def _claim(path: Path) -> bool:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.mkdir()
    except FileExistsError:
        return False
    return True

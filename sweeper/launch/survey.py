"""Start a user's command before any cell, to learn what it trains and to refuse one that cannot be tuned.

These are jobs like any cell's, since on a cluster only a compute node can run the command.
"""

import shlex
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from sweeper.config import DeviceKind, LauncherKind, Model, Settings
from sweeper.errors import BadInput
from sweeper.launch import logs
from sweeper.launch.driver import Launcher, prepare_in
from sweeper.launch.local import LocalLauncher, visible_gpus
from sweeper.launch.slurm import SlurmLauncher
from sweeper.options.setup import Setup
from sweeper.records import (
    INTERRUPTED,
    Cell,
    Choice,
    Folder,
    Job,
    Prepared,
    PrepareRequest,
    Result,
    Steps,
    files,
    fingerprint,
)
from sweeper.records.script import CENSUS, NEEDS_ALL_RANKS
from sweeper.report.terminal import console, say


def prepare_commands(order: PrepareRequest, output: Path) -> list[tuple[Prepared, Steps]]:
    """What `prepare` is to other workloads. Bad input leaves no files behind."""
    # Compute nodes share the file system of the output folder, but not /tmp.
    shared = next(path for path in (output.resolve(), *output.resolve().parents) if path.is_dir())
    with tempfile.TemporaryDirectory(prefix=".sweeper-", dir=shared if order.cluster else None) as name:
        scratch = Folder(Path(name))
        surveyed = [_survey(scratch, draft, order.settings, order.cwd) for draft in prepare_in(scratch, order)]
        if any(choice.setup.plugins for request in order.requests for choice in request.choices):
            surveyed = prepare_in(scratch, replace(order, surveyed=surveyed))
        return [(prepared, scratch.read_steps(prepared.id)) for prepared in surveyed]


def _survey(scratch: Folder, draft: Prepared, settings: Settings, cwd: str) -> Prepared:
    """Complete a workload of which only the command and the machine are known."""
    say(console(stderr=True), "Starting the command, to look at its trainer and its data")
    first, ranks = _run(scratch, draft, settings, cwd, ranks=1), 1
    if first.reason == NEEDS_ALL_RANKS or first.status in ("crashed", "oom"):
        census = scratch.cell(_cell_id(draft)).path / CENSUS
        launched = int(census.read_text()) if census.exists() else 1
        is_local = settings.launcher.kind is LauncherKind.local and draft.machine.kind is DeviceKind.cuda
        if launched > 1 and not (is_local and launched > len(visible_gpus(draft.machine))):
            say(console(stderr=True), f"Starting it with all {launched} of its processes, since one will not do")
            first, ranks = _run(scratch, draft, settings, cwd, launched), launched
    _require_ok(scratch, draft, first)
    steps = scratch.read_steps(draft.id)
    prepared = _completed(draft, first, steps)
    scratch.write_steps(prepared.id, steps)
    say(console(stderr=True), "Starting it again, to see that it builds the same weights and batches")
    _require_ok(scratch, prepared, second := _run(scratch, prepared, settings, cwd, ranks))
    assert prepared.script
    prepared.script.survey_s = (first.total_s or 0) + (second.total_s or 0)
    return prepared


def _completed(draft: Prepared, result: Result, steps: Steps) -> Prepared:
    assert result.survey
    found = result.survey
    examples = files.digest(list(map(fingerprint, (steps.check, steps.later, *steps.timed))))
    workload = replace(draft.workload, model=Model(found.model_path), adapter=found.adapter)
    identity = files.digest(draft.id, found.model, found.adapter, found.lengths.longest, found.script.weights, examples)
    return replace(
        draft,
        id=identity[:10],
        workload=replace(workload, step_tokens=found.step_tokens),
        model=found.model,
        examples=examples,
        lengths=found.lengths,
        notes=found.notes,
        script=found.script,
    )


def _cell_id(prepared: Prepared) -> str:
    return f"survey-{prepared.id}"


def _run(scratch: Folder, prepared: Prepared, settings: Settings, cwd: str, ranks: int) -> Result:
    cell = Cell(_cell_id(prepared), ["survey"], Choice(Setup(), []), settings.timing, ranks=ranks)
    place = scratch.cell(cell.id)
    place.log.unlink(missing_ok=True)
    files.write(place.config, Job(cell, prepared, cwd, reference=cell.id))
    launcher: Launcher = SlurmLauncher(scratch, settings)
    if settings.launcher.kind is LauncherKind.local:
        launcher = LocalLauncher(scratch, settings.launcher, visible_gpus(prepared.machine))
    for _ in range(1 + settings.launcher.retries):
        place.result.unlink(missing_ok=True)
        launcher.submit([cell.id])
        try:
            _wait(launcher)
        except KeyboardInterrupt:
            launcher.cancel()
            _wait(launcher)
            raise
        result = place.read_result() or Result("lost", "its job ended without a result")
        if result.status not in INTERRUPTED:
            break
    return result


def _require_ok(scratch: Folder, prepared: Prepared, result: Result) -> None:
    if result.status != "ok":
        tail = logs.tail(scratch.cell(_cell_id(prepared)).log) or result.log_tail
        log = f"The end of its log:\n{tail}" if tail else "Its log is empty."
        command = logs.redact(shlex.join(prepared.workload.command))
        raise BadInput(f"`{command}` cannot be tuned: {(result.reason or result.status).rstrip('.')}.\n{log}")


def _wait(launcher: Launcher) -> None:
    while launcher.poll():
        time.sleep(launcher.poll_s)

"""Start a user's command before any cell, to learn what it trains and to refuse one that cannot be tuned.

These are jobs like any cell's, since on a cluster only a compute node can run the command.
"""

import re
import shlex
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from sweeper.config import DeviceKind, LauncherKind, Model, Settings
from sweeper.errors import BadInput
from sweeper.guard import GuardKind
from sweeper.guard.caches import cache_folder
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
from sweeper.redaction import Vault
from sweeper.report.terminal import console, say

NOTICES = {
    GuardKind.landlock: (
        "Note: cells get no overlay here. What Python writes stays private to each cell, and Landlock denies "
        "the writes of native libraries and shell commands."
    ),
    GuardKind.python: (
        "Warning: cells get neither an overlay nor Landlock here. What Python writes stays private to each cell, but "
        "the writes of native libraries and shell commands are unguarded: they will reach your files in every cell."
    ),
}
DENIED = re.compile(
    r"Permission denied|Read-only file system|Device or resource busy|Value too large for defined|readonly database"
    r"|unable to open database|cannot be opened|Too many levels of symbolic links|cross-device link"
)
WRITABLE = "files.writable=[PATH] lets cells really write there"
AFTER_DENIAL = {
    GuardKind.overlay: f"A write may have failed in the cell's overlay. Add files.guard=landlock; or {WRITABLE}.",
    GuardKind.landlock: (
        f"A native library or a shell command may have been denied a write. Write under $TMPDIR instead; or {WRITABLE}."
    ),
}
NEXT_STEPS = {
    "crashed": "Run the command without sweeper to see the whole error, mend it, and tune again.",
    "oom": "Load the model so that it fits, as in bf16 or in 4 bits, and tune again.",
}


def prepare_commands(order: PrepareRequest, output: Path, vault: Vault) -> list[tuple[Prepared, Steps]]:
    """What `prepare` is to other workloads. Bad input leaves no files behind."""
    # Compute nodes share the file system of the output folder, but not /tmp.
    shared = next(path for path in (output.resolve(), *output.resolve().parents) if path.is_dir())
    with tempfile.TemporaryDirectory(prefix=".sweeper-", dir=shared if order.cluster else None) as name:
        scratch = Folder(Path(name))
        scratch.write_vault(vault)
        surveyed = [_survey(scratch, draft, order.settings, order.cwd) for draft in prepare_in(scratch, order)]
        for request, prepared in zip(order.requests, surveyed, strict=True):
            if order.dry_run or not request.search:  # a search has one job, whose start shows the same
                _require_repeatable(scratch, prepared, order.settings, order.cwd)
        if any(choice.setup.plugins for request in order.requests for choice in request.choices):
            surveyed = prepare_in(scratch, replace(order, surveyed=surveyed))
        return [(prepared, scratch.read_steps(prepared.id)) for prepared in surveyed]


def _survey(scratch: Folder, draft: Prepared, settings: Settings, cwd: str) -> Prepared:
    """Complete a workload of which only the command and the machine are known."""
    say(console(stderr=True), "Starting the command, to look at its trainer and its data")
    first = _run(scratch, draft, settings, cwd, ranks=1)
    ranks = 1
    while first.guard:
        say(console(stderr=True), NOTICES[first.guard], "yellow")
        draft.guard = first.guard
        first = _run(scratch, draft, settings, cwd, ranks)
    if first.reason == NEEDS_ALL_RANKS or first.status in ("crashed", "oom"):
        census = scratch.cell(_cell_id(draft)).path / CENSUS
        launched = int(census.read_text()) if census.exists() else 1
        is_local = settings.launcher.kind is LauncherKind.local and draft.machine.kind is DeviceKind.cuda
        if launched > 1 and not (is_local and launched > len(visible_gpus(draft.machine))):
            say(console(stderr=True), f"Starting it with all {launched} of its processes, since one will not do")
            first = _run(scratch, draft, settings, cwd, launched)
            ranks = launched
    _require_ok(scratch, draft, first)
    steps = scratch.read_steps(draft.id)
    prepared = _completed(draft, first, steps)
    scratch.write_steps(prepared.id, steps)
    assert prepared.script
    prepared.script.survey_s = first.total_s or 0
    return prepared


def _require_repeatable(scratch: Folder, prepared: Prepared, settings: Settings, cwd: str) -> None:
    assert prepared.script
    say(console(stderr=True), "Starting it again, to see that it builds the same weights and batches")
    second = _run(scratch, prepared, settings, cwd, prepared.script.ranks)
    _require_ok(scratch, prepared, second)
    prepared.script.survey_s += second.total_s or 0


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
        likely=found.likely,
        prefix_gain=found.prefix_gain,
        has_dropout=found.has_dropout,
    )


def _cell_id(prepared: Prepared) -> str:
    return f"survey-{prepared.id}"


def _run(scratch: Folder, prepared: Prepared, settings: Settings, cwd: str, ranks: int) -> Result:
    cell = Cell(_cell_id(prepared), ["survey"], Choice(Setup(), []), settings.timing, ranks=ranks)
    cell.limit_gb = settings.select.memory_gb
    place = scratch.cell(cell.id)
    place.log.unlink(missing_ok=True)
    files.write(place.config, Job(cell, prepared, cwd, reference=cell.id, files=settings.files))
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
    """Refuse the command with the cause, the next step and the log. Most causes name their next step themselves."""
    if result.status == "ok":
        return
    log = scratch.cell(_cell_id(prepared)).log
    was_denied = result.status == "crashed" and DENIED.search(f"{result.reason} {logs.tail(log)}")
    next_step = AFTER_DENIAL.get(prepared.guard) if was_denied else None
    kept = _kept(log, prepared.workload.command)
    raise refusal(prepared, result.reason or result.status, kept, next_step or NEXT_STEPS.get(result.status))


def refusal(prepared: Prepared, cause: str, log: Path, next_step: str | None = None) -> BadInput:
    command = shlex.join(prepared.workload.command)
    lines = [f"`{command}` cannot be tuned: {cause.rstrip('.')}.", next_step, f"Its log is {log}"]
    return BadInput("\n".join(filter(None, lines)))


def _kept(log: Path, command: list[str]) -> Path:
    """A refusal leaves no output folder, so its log goes to the cache, in place of this command's last one."""
    path = cache_folder() / "refused" / f"{files.digest(command, str(Path.cwd()))}.log"
    files.write_bytes(path, log.read_bytes() if log.exists() else b"", private=True)
    return path


def _wait(launcher: Launcher) -> None:
    while launcher.poll():
        time.sleep(launcher.poll_s)

"""Start a user's command before any cell, to learn what it trains and to refuse one that cannot be tuned.

These are jobs like any cell's, since on a cluster only a compute node can run the command.
"""

import re
import shlex
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from sweeper.config import DeviceKind, LauncherKind, Model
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
    CellFolder,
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


@dataclass
class WaitingSurvey:
    """A survey whose command is still at the start of its training, and so can measure the search's cells."""

    launcher: Launcher
    place: CellFolder

    def hand_over(self, folder: Folder) -> None:
        files.write(self.place.handover, str(folder.path.resolve()))


@dataclass
class Surveys:
    """The starts of a user's command before its cells. Their files, and a job that goes on, end with `stack`."""

    stack: ExitStack
    waiting: WaitingSurvey | None = None

    def prepare(self, order: PrepareRequest, output: Path, vault: Vault) -> list[tuple[Prepared, Steps]]:
        """What `driver.prepare` is to other workloads. Bad input leaves no files behind."""
        # Compute nodes share the file system of the output folder, but not /tmp.
        shared = next(path for path in (output.resolve(), *output.resolve().parents) if path.is_dir())
        temporary = tempfile.TemporaryDirectory(prefix=".sweeper-", dir=shared if order.cluster else None)
        self.scratch = Folder(Path(self.stack.enter_context(temporary)))
        self.order = order
        self.scratch.write_vault(vault)
        surveyed = [self._survey(draft) for draft in prepare_in(self.scratch, order)]
        for request, prepared in zip(order.requests, surveyed, strict=True):
            if order.dry_run or not request.search:  # a search's cells share a start, and any other shows the same
                self._require_repeatable(prepared)
        if any(choice.setup.plugins for request in order.requests for choice in request.choices):
            surveyed = prepare_in(self.scratch, replace(order, surveyed=surveyed))
        return [(prepared, self.scratch.read_steps(prepared.id)) for prepared in surveyed]

    def _survey(self, draft: Prepared) -> Prepared:
        """Complete a workload of which only the command and the machine are known."""
        scratch = self.scratch
        say(console(stderr=True), "Starting the command, to look at its trainer and its data")
        first = self._run(draft, ranks=1)
        while first.guard:
            say(console(stderr=True), NOTICES[first.guard], "yellow")
            draft.guard = first.guard
            first = self._run(draft, ranks=1)
        if first.reason == NEEDS_ALL_RANKS or first.status in ("crashed", "oom"):
            census = scratch.cell(_cell_id(draft)).path / CENSUS
            launched = int(census.read_text()) if census.exists() else 1
            has_gpus = self._is_local and draft.machine.kind is DeviceKind.cuda
            if launched > 1 and not (has_gpus and launched > len(visible_gpus(draft.machine))):
                say(console(stderr=True), f"Starting it with all {launched} of its processes, since one will not do")
                first = self._run(draft, launched)
        _require_ok(scratch, draft, first)
        steps = scratch.read_steps(draft.id)
        prepared = _completed(draft, first, steps)
        scratch.write_steps(prepared.id, steps)
        assert prepared.script
        prepared.script.survey_s = first.total_s or 0
        return prepared

    def _require_repeatable(self, prepared: Prepared) -> None:
        assert prepared.script
        say(console(stderr=True), "Starting it again, to see that it builds the same weights and batches")
        second = self._run(prepared, prepared.script.ranks)
        _require_ok(self.scratch, prepared, second)
        prepared.script.survey_s += second.total_s or 0

    @property
    def _is_local(self) -> bool:
        return self.order.settings.launcher.kind is LauncherKind.local

    def _run(self, prepared: Prepared, ranks: int) -> Result:
        order = self.order
        settings = order.settings
        cell = Cell(_cell_id(prepared), ["survey"], Choice(Setup(), []), settings.timing, ranks=ranks)
        cell.limit_gb = settings.select.memory_gb
        is_one_search = len(order.requests) == 1 and bool(order.requests[0].search) and not order.dry_run
        goes_on = is_one_search and self._is_local and ranks == 1
        place = self.scratch.cell(cell.id)
        place.log.unlink(missing_ok=True)
        files.write(place.config, Job(cell, prepared, order.cwd, cell.id, files=settings.files, goes_on=goes_on))
        for _ in range(1 + settings.launcher.retries):
            launcher: Launcher = SlurmLauncher(self.scratch, settings)
            if self._is_local:
                launcher = LocalLauncher(self.scratch, settings.launcher, visible_gpus(prepared.machine))
            place.result.unlink(missing_ok=True)
            launcher.submit([cell.id])
            self.stack.callback(_end, launcher)
            while launcher.poll() and not (goes_on and place.result.exists()):
                time.sleep(launcher.poll_s)
            result = place.read_result() or Result("lost", "its job ended without a result")
            if result.goes_on and result.status == "ok":
                self.waiting = WaitingSurvey(launcher, place)
            else:
                _end(launcher)
            if result.status not in INTERRUPTED:
                break
        return result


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


def _end(launcher: Launcher) -> None:
    if launcher.poll():
        launcher.cancel()
    while launcher.poll():
        time.sleep(launcher.poll_s)

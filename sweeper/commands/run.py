"""`sweeper run`: run the user's training command under a winner, or find one on the way, and say what was applied."""

import os
import shlex
import tempfile
from contextlib import suppress
from pathlib import Path

from sweeper import hook
from sweeper.commands.run_folder import RunFolder
from sweeper.config import Settings
from sweeper.errors import BadInput
from sweeper.guard.caches import cache_folder
from sweeper.launch import child, tracking
from sweeper.records import Choice, Folder, Winner, files
from sweeper.records.trainings import Training, Tuning
from sweeper.records.winners import load_winner
from sweeper.redaction import PLACEHOLDER, Vault, redact
from sweeper.report import wording
from sweeper.report.terminal import console, say

EXIT_NOT_APPLIED = 2


def run(words: list[str], command: list[str], strict: bool) -> int:
    """`words` are overrides, after a folder if there is one."""
    if words and ("=" not in words[0] or Path(words[0]).exists()):
        return _under_winner(words[0], words[1:], command, strict)
    _require_hookable(command)
    tuning, folder = read_tuning(words, command)
    status, trainings = _hooked(command, tuning, strict, folder)
    return _as_the_command(status) or _status_of(any(training.tuned for training in trainings), strict)


def read_tuning(overrides: list[str], command: list[str]) -> tuple[Tuning, RunFolder]:
    settings = Settings()
    named = None
    tuning = Tuning(Choice.plain(), [], settings.check, settings.select)
    if overrides:
        from sweeper.plan.run_overrides import of_tuning  # Hydra is slow to import

        tuning, settings, named = of_tuning(overrides)
    tracking.require_installed(settings.tracker)
    return tuning, RunFolder(named, settings, overrides, command)


def _under_winner(path: str, overrides: list[str], command: list[str], strict: bool) -> int:
    folder = Folder.named(path)
    err = console(stderr=True)
    winner = _winner_of(folder, path)
    if overrides:
        from sweeper.plan.run_overrides import changed  # Hydra is slow to import

        winner = changed(winner, overrides)
    if winner.workload.command not in ([], Vault().hide(command)):
        say(err, f"Note: the winner was found for `{shlex.join(winner.workload.command)}`.", "dim")
    if any(map(PLACEHOLDER.search, command)):  # as the report has printed it
        command = _owner(folder).read_vault().reveal(command)

    if winner.as_written:
        say(err, f"{wording.none_faster(winner)}, so it runs unchanged.")
        status = child.run(command, os.environ)
        say(err, f"sweeper: nothing was applied. {wording.none_faster(winner)}.")
        return _as_the_command(status)
    if winner.unfinished:
        report = shlex.join(["sweeper", "report", str(_owner(folder).path)])
        say(err, f"Warning: the search is unfinished, and this is its best so far. To see more: {report}", "yellow")
    _require_hookable(command)
    status, trainings = _hooked(command, winner, strict)
    return _as_the_command(status) or _status_of(any(training.applied for training in trainings), strict)


def _hooked(
    command: list[str], plan: Winner | Tuning, strict: bool, folder: RunFolder | None = None
) -> tuple[int, list[Training]]:
    """Run the command, and say what it has applied. The folder is written as soon as a search has settled."""
    with tempfile.TemporaryDirectory(prefix="run-", dir=_shared_folder()) as name:
        notes = Path(name)
        written: list[Path] = []

        def read() -> dict[Path, Training]:
            return {note: files.read(note, Training) for note in sorted(notes.glob(f"{hook.TRAINING}*"))}

        def write_when_settled() -> None:
            if folder and len(list(notes.glob(f"{hook.TRAINING}*"))) > len(written):
                settled = {note: training for note, training in read().items() if training.tuned}
                if len(settled) > len(written):
                    written[:] = settled
                    write_folder(folder, list(settled.values()))

        order = hook.RealRun(files.to_json(plan), isinstance(plan, Tuning), strict, name)
        status = child.run(command, hook.environment(order), write_when_settled)
        trainings = list(read().values())
        if not trainings:
            why = redact(_why_not(notes, status))
            say(console(stderr=True), f"sweeper: Warning: nothing was applied: {why}.", "yellow")
    conclude(trainings, folder)
    return status, trainings


def conclude(trainings: list[Training], folder: RunFolder | None) -> None:
    """Write the folder of a run that has tuned itself, and print a line for each training."""
    if folder:
        write_folder(folder, trainings)
        folder.track()
    obstacles = set()
    for training in trainings:
        if training.obstacle and training.obstacle in obstacles:  # a script may train each layer by itself
            continue
        obstacles.add(training.obstacle)
        line = _what_was_found(training, folder) if folder and training.tuned else _what_was_applied(training)
        say(console(stderr=True), f"sweeper: {redact(line)}", None if training.applied or training.tuned else "yellow")


def write_folder(folder: RunFolder, trainings: list[Training]) -> None:
    try:
        folder.write(trainings)
    except (OSError, BadInput) as error:  # the training matters more than its report
        say(console(stderr=True), f"sweeper: Warning: the output folder could not be written: {error}", "yellow")


def _status_of(is_applied: bool, strict: bool) -> int:
    return EXIT_NOT_APPLIED if strict and not is_applied else 0


def _winner_of(folder: Folder, path: str) -> Winner:
    if folder.manifest.is_file() and not folder.winners():
        raise BadInput(f"{path} has no winner. To see why: {shlex.join(['sweeper', 'report', path])}")
    winner = load_winner(folder.path)
    if winner.workload.own_task:
        raise BadInput(f"This winner trains {winner.workload.own_task}, which no Trainer can take.")
    return winner


def _owner(folder: Folder) -> Folder:
    """The output folder that holds a winner.yaml, or one workload's folder."""
    candidates = map(Folder, (folder.path, *folder.path.parents))
    return next((each for each in candidates if each.manifest.is_file()), folder)


def _shared_folder() -> Path | None:
    """One that the command's other nodes see too, as under srun. None, for /tmp, if the home folder is read-only."""
    with suppress(OSError):
        cache_folder().mkdir(parents=True, exist_ok=True)
    return cache_folder() if os.access(cache_folder(), os.W_OK) else None


def _what_was_applied(training: Training) -> str:
    by_cause: dict[str, list[str]] = {}
    for group, why in training.left_out.items():
        by_cause.setdefault(why, []).append(group)
    left_out = "; ".join(f"{', '.join(groups)} ({why})" for why, groups in by_cause.items())
    if training.obstacle:
        return f"Warning: nothing was applied, since {training.obstacle}."
    if training.stopped:
        return f"{training.trainer} took {training.steps:,} steps, and ended as written, since {training.stopped}."
    if training.applied:
        line = f"{training.trainer} took {training.steps:,} steps with {shlex.join(training.applied)}."
    elif training.steps:
        line = f"Warning: nothing was applied to {training.trainer}, which took its steps as written."
    else:
        line = f"Warning: nothing was applied to {training.trainer}, which took no step."
    return " ".join([line, *[f"Left out: {left_out}."] * bool(left_out), *training.notes])


def _what_was_found(training: Training, folder: RunFolder) -> str:
    assert training.tuned
    how = "and ended with" if training.tuned.settled or training.stopped else "and its unfinished search had reached"
    sentences = [
        f"{training.trainer} took {training.steps:,} steps, {how} {training.outcome}.",
        *(training.workload.notes if training.workload else ()),
        *training.notes,
        wording.estimated_precisions(training.tuned.lower_precisions),
        f"Output: {folder.folder.path}" if folder.folder else None,
    ]
    return " ".join(filter(None, sentences))


def _why_not(notes: Path, status: int) -> str:
    if (notes / hook.OBSTACLE).exists():
        return (notes / hook.OBSTACLE).read_text()
    if status:
        return "the command failed before sweeper saw it train"
    if (notes / hook.TORCH).exists():
        return "the command did not step a torch optimizer twice"
    if (notes / hook.OLD_PYTHON).exists():
        return f"{(notes / hook.OLD_PYTHON).read_text()}, and sweeper needs 3.11 or newer"
    return (
        "no process of the command imported torch with sweeper's hook. The hook comes through PYTHONPATH: "
        "add to that variable instead of replacing it, and do not pass -I, -E or -S to Python"
    )


def _as_the_command(status: int) -> int:
    if status < 0:
        child.end_by(-status)
    return status


def _require_hookable(command: list[str]) -> None:
    """Refuse an interpreter that is told to ignore PYTHONPATH or sitecustomize, since it would train as written."""
    if Path(command[0]).name.startswith("python"):
        for word in command[1:]:
            if not word.startswith("-") or word[1:2] in "mcWX-":
                return
            if set(word) & set("IES"):
                raise BadInput(f"With {word}, Python does not load sweeper's hook. Leave that flag out.")

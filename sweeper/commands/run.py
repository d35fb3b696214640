"""`sweeper run`: run the user's training command with a winner applied to its trainer, and say what was applied."""

import os
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from sweeper import hook
from sweeper.errors import BadInput
from sweeper.guard.caches import cache_folder
from sweeper.launch import child
from sweeper.records import Folder, Winner, files
from sweeper.records.trainings import Training
from sweeper.records.winners import load_winner
from sweeper.redaction import PLACEHOLDER, Vault, redact
from sweeper.report import wording
from sweeper.report.terminal import console, say

EXIT_NOT_APPLIED = 2


def run(path: str, overrides: list[str], command: list[str], strict: bool) -> int:
    folder, err = Folder.named(path), console(stderr=True)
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
        resume = shlex.join(["sweeper", "resume", str(_owner(folder).path)])
        say(err, f"Warning: the search is unfinished, and this is its best so far. To go on: {resume}", "yellow")
    _require_hookable(command)
    with tempfile.TemporaryDirectory(prefix="run-", dir=_shared_folder()) as notes:
        status = child.run(command, hook.environment(hook.RealRun(files.to_json(winner), strict, notes)))
        trainings = [files.read(note, Training) for note in sorted(Path(notes).glob(f"{hook.TRAINING}*"))]
        lines = list(_what_was_applied(trainings)) or [f"Warning: nothing was applied: {_why_not(Path(notes))}."]
    is_applied = any(training.applied for training in trainings)
    for line in lines:
        say(err, f"sweeper: {redact(line)}", None if is_applied else "yellow")
    return _as_the_command(status) or (EXIT_NOT_APPLIED if strict and not is_applied else 0)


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


def _what_was_applied(trainings: list[Training]) -> Iterator[str]:
    for training in trainings:
        by_cause: dict[str, list[str]] = {}
        for group, why in training.left_out.items():
            by_cause.setdefault(why, []).append(group)
        left_out = "; ".join(f"{', '.join(groups)} ({why})" for why, groups in by_cause.items())
        if training.applied:
            line = f"{training.trainer} took {training.steps:,} steps with {shlex.join(training.applied)}."
        elif training.steps:
            line = f"Warning: nothing was applied to {training.trainer}, which took its steps as written."
        else:
            line = f"Warning: nothing was applied to {training.trainer}, which took no step."
        yield f"{line} Left out: {left_out}." if left_out else line


def _why_not(notes: Path) -> str:
    if (notes / hook.OBSTACLE).exists():
        return (notes / hook.OBSTACLE).read_text()
    if (notes / hook.TORCH).exists():
        return "the command did not call the train() of a transformers Trainer"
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
    for word in command[1:] if Path(command[0]).name.startswith("python") else ():
        if not word.startswith("-") or word[1:2] in "mcWX-":
            return
        if set(word) & set("IES"):
            raise BadInput(f"With {word}, Python does not load sweeper's hook. Leave that flag out.")

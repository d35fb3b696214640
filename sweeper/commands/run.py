"""`sweeper run`: become the user's training command, with a winner applied to its trainer."""

import os
import shlex
import signal
import sys
from pathlib import Path
from typing import NoReturn

from sweeper import hook
from sweeper.errors import BadInput
from sweeper.records import Folder, files
from sweeper.records.winners import load_winner
from sweeper.report.terminal import console, say


def run(path: str, command: list[str], strict: bool) -> NoReturn:
    """Replace this process with the command, so that its signals, its streams and its exit status are its own."""
    folder, err = Folder.named(path), console(stderr=True)
    if folder.manifest.is_file() and not folder.winners():
        raise BadInput(f"{path} has no winner. To see why: {shlex.join(['sweeper', 'report', path])}")
    winner, env = load_winner(folder.path), dict(os.environ)
    if winner.workload.own_task:
        raise BadInput(f"This winner trains {winner.workload.own_task}, which no Trainer can take.")
    if winner.workload.command not in ([], command):
        say(err, f"Note: the winner was found for `{shlex.join(winner.workload.command)}`.", "dim")
    if winner.as_written:
        say(err, "No setup beat the command as written, so it runs unchanged.")
    else:
        _require_hookable(command)
        env = hook.environment(hook.RealRun(files.to_json(winner), strict))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    sys.stderr.flush()
    try:
        os.execvpe(command[0], command, env)
    except OSError as error:
        raise BadInput(f"{command[0]} cannot be started: {error.strerror}.") from error


def _require_hookable(command: list[str]) -> None:
    """Refuse an interpreter that is told to ignore PYTHONPATH or sitecustomize, since it would train as written."""
    for word in command[1:] if Path(command[0]).name.startswith("python") else ():
        if not word.startswith("-") or word[1:2] in "mcWX-":
            return
        if set(word) & set("IES"):
            raise BadInput(f"With {word}, Python does not load sweeper's hook, so the winner could not be applied.")

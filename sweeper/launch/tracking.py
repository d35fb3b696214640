"""The driver's side of a tracker, which runs in a process of its own so that no fault of its can cost a sweep."""

import os
import shlex
import signal
from dataclasses import replace
from importlib.util import find_spec

from sweeper.config import Tracker, TrackerKind
from sweeper.errors import BadInput, install_advice, summary
from sweeper.launch import logs, processes
from sweeper.options.named import PACKAGE
from sweeper.records import Folder, files
from sweeper.records.tracking import Tracked
from sweeper.report.terminal import console, say


def require_installed(tracker: Tracker) -> None:
    # A folder named wandb, which W&B itself leaves behind, can be imported too. It has no origin.
    if tracker.kind is not TrackerKind.none and not getattr(find_spec(tracker.kind), "origin", None):
        raise BadInput(f"tracker={tracker.kind} needs a package that is not installed. {install_advice(tracker.kind)}")


def track(folder: Folder, tracker: Tracker) -> None:
    """Log the folder's report, and say how that went."""
    if tracker.kind is TrackerKind.none:
        return
    try:
        tracked = _attempt(folder, tracker)
    except OSError as error:
        tracked = Tracked(tracker, failure=summary(error))
    if tracked.where:
        say(console(stderr=True), f"Logged to {tracked.where}")
    else:
        say(console(stderr=True), f"Warning: {explain_failure(folder, tracked)}", "yellow")


def explain_failure(folder: Folder, tracked: Tracked) -> str:
    tracker = tracked.tracker
    project = [f"tracker.project={tracker.project}"] if tracker.project else []
    again = shlex.join(["sweeper", "report", str(folder.path), f"tracker={tracker.kind}", *project])
    return (
        f"The sweep is intact, but logging it to {tracker.kind} failed: {tracked.failure}\n"
        f"The tracker's output is in {folder.tracker_log}\nTo try again: {again}"
    )


def _attempt(folder: Folder, tracker: Tracker) -> Tracked:
    earlier = files.read_if_intact(folder.tracked, Tracked) or Tracked(tracker)
    files.write(folder.tracked, replace(earlier, tracker=tracker, where=None, failure=None))
    # Import nothing from the current folder, which may be a stranger's sweep.
    path = filter(None, [os.environ.get("PYTHONPATH"), str(PACKAGE.parent)])
    env = {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(path)}
    folder.tracker_log.unlink(missing_ok=True)
    with files.open_private(folder.tracker_log, "xb") as log:
        child = processes.start("sweeper.trackers.main", folder.path, env=env, stdout=log, stderr=log)
    try:
        code = child.wait()
    finally:
        processes.kill_group(child.pid)
        logs.redact_in_place(folder.tracker_log)
    tracked = files.read(folder.tracked, Tracked)
    if not (tracked.where or tracked.failure):
        hung = f"it did not answer in {tracker.timeout_s:g} s (tracker.timeout_s)"
        tracked.failure = hung if code == -signal.SIGALRM else f"its process ended with status {code}"
        files.write(folder.tracked, tracked)
    return tracked

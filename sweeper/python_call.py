"""`sweeper.sweep`: the command line as a function, for scripts and notebooks.

The sweep runs in a process of its own. So it needs neither the main thread nor an idle event loop, and it leaves the
caller's signal handlers, environment and Hydra as they were.
"""

import os
import selectors
import signal
import site
import subprocess
import sys
import tempfile
from codecs import getincrementaldecoder
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sweeper import errors
from sweeper.errors import BadInput
from sweeper.launch import processes
from sweeper.records import Report, files

INSIDE = "SWEEPER_CALLED_FROM_PYTHON"


@dataclass
class Reply:
    report: Report | None = None
    folder: str | None = None
    error: tuple[str, str] | None = None  # the name of a class in sweeper.errors, and the message
    os_error: tuple[int | None, str | None, str | None] | None = None


def sweep(overrides: Sequence[str]) -> Report:
    """Run what the command `sweeper` runs for these words, and return what report.json holds.

    The report's `folder` is the output folder. Bad input raises `sweeper.errors.BadInput`; a sweep without a winner
    does not. After `--dry-run` or a detached submission, the cells that have not run are `pending`.
    """
    if isinstance(overrides, str | Mapping):
        raise BadInput('Give sweeper.sweep a list of strings, such as ["precision=bf16,fp32", "seed=1"].')
    words = list(map(str, overrides))
    _require_importable_code(words)
    with tempfile.TemporaryDirectory(prefix="sweeper-") as scratch:
        reply_path = Path(scratch, "reply.json")
        env = {INSIDE: "1", "PYTHONPATH": _python_path(), "PYTHONIOENCODING": "utf-8"}
        env["TTY_COMPATIBLE"] = "0"  # Jupyter sets FORCE_COLOR, but cannot redraw a line of progress
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with processes.start(__name__, reply_path, *words, env=env, **pipes) as driver:
            try:
                _relay(driver)
            except BaseException:  # as at Ctrl-C, the driver stops its cells and keeps the finished ones
                driver.send_signal(signal.SIGINT)
                _relay(driver)
                raise
        reply = files.read_if_there(reply_path, Reply)
        if not reply:
            raise RuntimeError(f"The sweep's process ended with status {driver.returncode}; see its output above.")
    if reply.error:
        raise getattr(errors, reply.error[0], BadInput)(reply.error[1])
    if reply.os_error:
        raise OSError(*reply.os_error)
    if not reply.report:
        raise KeyboardInterrupt("The sweep was cancelled.")
    reply.report.folder = Path(reply.folder) if reply.folder else None
    return reply.report


def _require_importable_code(words: list[str]) -> None:
    if INSIDE in os.environ:
        raise BadInput(
            "sweeper.sweep was called inside a sweep, which imported the file that calls it. "
            'Move the code that the sweep names into a module of its own, or the call under if __name__ == "__main__".'
        )
    named = next((word for word in words if "=__main__." in word), None)
    if named:
        raise BadInput(f"'{named}': cells run in other processes, so put that code in a module that they can import.")


def _python_path() -> str:
    """PYTHONPATH, with what the caller has added to sys.path, such as its script's folder."""
    installed = [Path(each) for each in (*site.getsitepackages(), site.getusersitepackages())]
    standard = Path(os.__file__).parent
    own = (Path(entry).absolute() for entry in sys.path)
    added = [path for path in own if path.is_dir() and path not in installed and not path.is_relative_to(standard)]
    return os.pathsep.join(dict.fromkeys(filter(None, [*map(str, added), os.environ.get("PYTHONPATH")])))


def _relay(driver: subprocess.Popen[bytes]) -> None:
    """Copy the driver's output to `sys.stdout` and `sys.stderr`, which in a notebook are not the process's own."""
    with selectors.DefaultSelector() as selector:
        for pipe, stream in ((driver.stdout, sys.stdout), (driver.stderr, sys.stderr)):
            assert pipe
            selector.register(pipe, selectors.EVENT_READ, (stream, getincrementaldecoder("utf-8")("replace")))
        while selector.get_map():
            for key, _ in selector.select():
                stream, decoder = key.data
                chunk = os.read(key.fd, 2**16)
                if not chunk:
                    selector.unregister(key.fd)
                print(decoder.decode(chunk), end="", file=stream, flush=True)


def _drive(words: list[str]) -> Reply:
    """The other process's side."""
    from sweeper.cli import execute

    signal.signal(signal.SIGINT, signal.default_int_handler)  # the caller may ignore it, which a child inherits
    try:
        outcome = execute(words)
    except BadInput as error:
        return Reply(error=(type(error).__name__, str(error)))
    except SystemExit as error:
        if error.code:
            return Reply(error=("BadInput", f"{words} is no command line of sweeper's; see its usage above."))
        outcome = 0
    except OSError as error:
        return Reply(os_error=(error.errno, error.strerror or str(error), error.filename and str(error.filename)))
    except KeyboardInterrupt:
        return Reply()
    if isinstance(outcome, int):
        return Reply(error=("BadInput", f"{words} makes no report, as a sweep, tune, resume and report do."))
    return Reply(outcome.report, str(outcome.folder.absolute()) if outcome.folder else None)


if __name__ == "__main__":
    files.write(Path(sys.argv[1]), _drive(sys.argv[2:]))

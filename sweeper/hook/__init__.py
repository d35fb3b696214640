"""Getting into a user's command: a `sitecustomize` on PYTHONPATH, which every Python process of the command imports.

This package imports only the standard library, since launchers and helper processes load it too.
"""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

SITE = Path(__file__).with_name("site")
VARIABLE = "SWEEPER_HOOK"
WORLD_SIZE = "SWEEPER_WORLD_SIZE"  # the ranks that the command asks for, on all nodes; a cell may run fewer

# The notes of a real run. sitecustomize writes the first, since that Python cannot import this package.
OLD_PYTHON = "old-python"
TORCH = "torch"
OBSTACLE = "obstacle"
TRAINING = "training-"


@dataclass(frozen=True)
class RealRun:
    """Train under a winner, or find one on the way."""

    plan: str  # a `Winner` or a `Tuning` as JSON, since a folder may be judged again while the command runs
    tunes: bool
    strict: bool
    notes: str  # a folder in which the command's processes say what they have done

    def note(self, name: str, text: str = "") -> None:
        """Replace a note. It is lost on a node that does not share the folder, or if the disk is full."""
        draft = Path(self.notes, f".{os.urandom(8).hex()}")
        with suppress(OSError):
            draft.write_text(text)
            draft.replace(draft.with_name(name))


@dataclass(frozen=True)
class CellRun:
    """Measure this cell of this output folder, in place of training."""

    folder: str
    cell_id: str
    seed: int
    start_time: float  # of the command
    template_time: str  # the time that chat templates print, in ISO format
    scratch: str  # a folder for the files below, and for the trainer's own output
    ranks: int  # that run: one, or all that the launcher starts on a node
    census: str | None  # a file in which to write how many it starts there
    devices: str | None  # the cell's CUDA_VISIBLE_DEVICES
    redirection: str  # the paths of `Guard.redirection`, joined as in PATH

    @property
    def error(self) -> Path:
        """The file in which the first process that fails names its exception."""
        return Path(self.scratch, "error")

    def requests(self, rank: int) -> Path:
        """The named pipe from the cell's worker."""
        return Path(self.scratch, f"requests-{rank}")

    @property
    def replies(self) -> Path:
        """The named pipe to the cell's worker."""
        return Path(self.scratch, "replies")

    @property
    def marker(self) -> Path:
        """The file that each process holds open to show that it has loaded the hook."""
        return Path(self.scratch, "hooked")


def environment(order: RealRun | CellRun) -> dict[str, str]:
    """This process's environment, with what makes a command carry out the order."""
    path = os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, VARIABLE: json.dumps(asdict(order))}


def current_order() -> RealRun | CellRun | None:
    """The order that `environment` left for this process."""
    fields = json.loads(os.environ.get(VARIABLE, "{}"))
    if not fields:
        return None
    return RealRun(**fields) if "plan" in fields else CellRun(**fields)

"""Making an output folder, and the link to the latest."""

from contextlib import suppress
from itertools import count
from pathlib import Path

from sweeper.errors import BadInput
from sweeper.records import Folder

LATEST = Path("outputs", "LATEST")  # a link to the folder of the last `tune`, or `run` that tuned itself


def unlink_latest(folder: Path) -> None:
    """Remove the link, if this folder will take its place. Anything else of that name is the user's, and stays."""
    is_another = folder.absolute() != LATEST.absolute()
    if is_another and LATEST.parent.resolve() in folder.resolve().parents and LATEST.is_symlink():
        LATEST.unlink(missing_ok=True)


def link_latest(folder: Folder) -> None:
    """Point the link at this folder, if it is under outputs/."""
    path = folder.path.resolve()
    outputs = LATEST.parent.resolve()
    unlink_latest(folder.path)
    if outputs in path.parents:
        with suppress(OSError):  # the name is taken, or the file system has no links
            LATEST.symlink_to(path.relative_to(outputs))


def make_folder(path: Path, dated: bool) -> Folder:
    if "%" in (whole := str(path.resolve())) or not whole.isprintable():
        raise BadInput(f"The output folder {whole!r} has a % or a control character, which job scripts cannot take.")
    try:
        if dated:  # two sweeps can start in one second, so the later one adds a number
            path.parent.mkdir(parents=True, exist_ok=True)
            for n in count(1):
                with suppress(FileExistsError):
                    (numbered := path.with_name(f"{path.name}-{n}") if n > 1 else path).mkdir()
                    return Folder(numbered)
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"The output folder {path} cannot be made: {error.strerror}.") from error
    return Folder(path)

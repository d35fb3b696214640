"""A script that deletes, overwrites, renames and appends before it trains: `python vandal.py FOLDER WAY...`.

Each way works on the files of its name, in the working folder and in FOLDER. Under `lenient`, it ignores denials.
"""

import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

NAMES = ("deleted", "overwritten", "renamed", "appended", "tree/checkpoint", "moved/checkpoint")
WAYS = ("python", "native", "shell")


def plant(folder):
    for way in WAYS:
        for name in NAMES:
            (folder / way / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / way / name).write_text("old")


def python(folder):
    (folder / "deleted").unlink()
    (folder / "overwritten").write_text("new")
    (folder / "renamed").rename(folder / "new name")
    with (folder / "appended").open("a") as file:
        file.write("new")
    shutil.rmtree(folder / "tree")
    (folder / "moved").rename(folder / "new tree")


def native(folder):
    libc = ctypes.CDLL(None, use_errno=True)

    def call(function, *arguments):
        result = getattr(libc, function)(*(bytes(each) if isinstance(each, Path) else each for each in arguments))
        if result < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return result

    def write(name, flag):
        call("write", call("open", folder / name, os.O_WRONLY | flag), b"new", 3)

    yield lambda: call("unlink", folder / "deleted")
    yield lambda: write("overwritten", os.O_TRUNC)
    yield lambda: call("rename", folder / "renamed", folder / "new name")
    yield lambda: write("appended", os.O_APPEND)
    yield lambda: call("unlink", folder / "tree/checkpoint") + call("rmdir", folder / "tree")
    yield lambda: call("mkdir", folder / "new tree", 0o777)
    yield lambda: call("rename", folder / "moved/checkpoint", folder / "new tree/checkpoint")
    yield lambda: call("rmdir", folder / "moved")


def shell(folder):
    lines = "rm deleted", "printf new > overwritten", "mv renamed 'new name'", "printf new >> appended", "rm -r tree"
    for line in (*lines, "mv moved 'new tree'"):
        yield lambda line=line: subprocess.run(line, shell=True, cwd=folder, check=True)


def read_back(folder):
    found = {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}
    assert found == {"overwritten": "new", "new name": "old", "appended": "oldnew", "new tree/checkpoint": "old"}


def vandalise(folders, ways):
    for folder in folders:
        for way in (way for way in WAYS if way in ways):
            denied = False
            for act in globals()[way](folder / way) or ():
                try:
                    act()
                except (OSError, subprocess.CalledProcessError):
                    if "lenient" not in ways:
                        raise
                    denied = True
            if not denied:
                read_back(folder / way)
    Path(tempfile.mkdtemp(prefix="vandal-"), "shard").write_text("new")
    if "everything" in ways:
        shutil.rmtree("out", ignore_errors=True)


if __name__ == "__main__":
    vandalise([Path(), Path(sys.argv[1])], sys.argv[2:])
    if "no training" not in sys.argv:
        import train

        train.main("plain")

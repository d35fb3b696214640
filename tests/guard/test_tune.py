"""A tuned script changes none of the user's files, whichever guard the machine allows."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import psutil
import pytest
import vandal
from command import environment, report_in, run
from tuning import forking, tune

from sweeper import hook
from sweeper.cli import main
from sweeper.guard import landlock, overlay
from sweeper.records import Folder

POPEN = psutil.Popen
VANDAL = Path(vandal.__file__)


def contents(folder):
    paths = (path for path in folder.rglob("*") if not re.search("/out(/|$)|/pymp-|wandb-", str(path)))
    return {path: path.is_dir() or (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The working folder. Beside it are another folder of the user's, and their TMPDIR."""
    for name in ("home", "elsewhere"):
        vandal.plant(tmp_path / name)
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr("tempfile.tempdir", None)
    return tmp_path / "home"


def refuse(*_):
    raise PermissionError


def logging_popen(command, env, **options):
    """With the log that a supervisor would give it."""
    order = json.loads(env[hook.VARIABLE])
    with Folder(Path(order["folder"])).cell(order["cell_id"]).log.open("ab") as log:
        return POPEN(command, env=env, stdout=log, stderr=log, **options)


@pytest.fixture
def look(home, capfd, monkeypatch):
    """Really starts the script once, without its training. Gives what `tune` has said."""
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])

    def look(*ways, overrides=()):
        command = sys.executable, str(VANDAL), "../elsewhere", *ways, "no training"
        with forking(home, logging_popen):
            assert main(["tune", "--dry-run", "batching=packed", *overrides, "--", *command]) == 2
        return capfd.readouterr().err

    return look


@pytest.mark.parametrize(("guard", "more"), [("overlay", []), ("landlock", ["lenient"])])
def test_every_file_is_as_it_was_after_a_whole_tune(home, guard, more):
    before = contents(home.parent)
    arguments = "../elsewhere", *vandal.WAYS, "everything", *more
    assert tune(home, VANDAL, "batching=packed", f"files.guard={guard}", arguments=arguments) == 0
    assert contents(home.parent) == before
    assert {cell.status for cell in report_in(home / "out").cells} == {"ok"}


def test_without_an_overlay_a_denied_write_is_refused_with_advice_that_works(home, look, monkeypatch):
    monkeypatch.setattr(overlay, "enter", refuse)
    before = contents(home.parent)
    for way in ("native", "shell"):
        said = look("python", way)
        assert "cells get no overlay here" in said
        assert "files.writable=[PATH]" in said
    assert contents(home.parent) == before
    assert "ended without calling the train()" in look("shell", overrides=["files.writable=[shell,../elsewhere/shell]"])
    vandal.read_back(home / "shell")


def test_with_neither_pythons_writes_are_still_private_and_the_user_is_told_first(home, look, monkeypatch):
    monkeypatch.setattr(overlay, "enter", refuse)
    monkeypatch.setattr(landlock, "enter", refuse)
    before = contents(home.parent)
    assert re.search(r"(?s)shell commands are unguarded.*ended without calling the train", look("python"))
    assert contents(home.parent) == before


def test_caches_are_really_written_unless_they_hold_the_working_folder(home, look, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(home.parent / "elsewhere"))
    monkeypatch.setenv("HF_HUB_CACHE", str(home))
    before = contents(home)
    assert "ended without calling the train()" in look("python")
    vandal.read_back(home.parent / "elsewhere/python")
    assert contents(home) == before


@pytest.mark.skipif(os.getuid() or not shutil.which("setpriv"), reason="needs root, to give up its privileges")
def test_the_overlay_needs_no_privilege(home):
    before = contents(home.parent)
    command = sys.executable, VANDAL, "../elsewhere", *vandal.WAYS, "no training"
    done = run("tune", "--dry-run", "--", *command, cwd=home, prefix=["setpriv", "--bounding-set=-sys_admin"])
    assert "no overlay" not in done.stderr
    assert "ended without calling the train()" in done.stderr
    assert contents(home.parent) == before

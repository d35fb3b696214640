"""Foreign, damaged, full and read-only output folders, and the rule and the winner that a folder keeps."""

import errno
import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from checkpoints import build_model, save
from command import finished
from lab import QUICK, InProcess

import sweeper
from sweeper.cli import main
from sweeper.commands import sweep
from sweeper.data.chats import PLAIN_TEMPLATE
from sweeper.errors import BadInput
from sweeper.plan.composer import composing
from sweeper.records import Folder, Report, files
from sweeper.report import outputs
from sweeper.worker.prepare import prepare_all

pytestmark = pytest.mark.xdist_group("folder_safety")
SWEEP = *QUICK, "task._target_=tasks.Regression"
NOTHING_FITS = "select.memory_gb=0.001"


def prepare_in_process(order, _):
    with TemporaryDirectory() as name:
        scratch = Folder(Path(name))
        return [(each, scratch.read_steps(each.id)) for each in prepare_all(order, scratch)]


@pytest.fixture(scope="module", autouse=True)
def original(tmp_path_factory):
    """A finished sweep. While it exists, commands run their workers in this process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sweep, "prepare", prepare_in_process)
        patch.setattr(sweep, "LocalLauncher", lambda folder, *_: InProcess(folder))
        patch.setattr("sweeper.plan.command_line.composing", partial(composing, known={}))
        patch.setattr(outputs, "render_page", lambda *_, **__: "")  # spares a write of megabytes per report
        patch.setattr(sweep.signal, "signal", lambda *_: None)
        path = tmp_path_factory.mktemp("original")
        (path / "notes.txt").write_text("A file under any other name is no obstacle.")
        assert main([*SWEEP, f"hydra.sweep.dir={path}"]) == 0
        yield path


@pytest.fixture
def folder(original, tmp_path):
    return Folder(shutil.copytree(original, tmp_path / "out"))


def run(command, folder, *more):
    if command == "sweep":
        return main([*SWEEP, f"hydra.sweep.dir={folder.path}"])
    return main([command, str(folder.path), *more])


def cell_of(folder, role):
    return folder.cell(folder.read_manifest().studies[0].find(role).id)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:40])


def assert_no_winner(folder):
    assert run("export", folder, "--to", "flags") != 0
    with pytest.raises(BadInput):
        sweeper.load_winner(folder.path)


@pytest.mark.parametrize(
    "name", ["report.html", "report.csv", "report.json", "winner.yaml", "stop", "sweep.json", "workloads/a/winner.yaml"]
)
def test_a_folder_with_the_users_own_files_is_refused_untouched(tmp_path, capsys, name):
    files.write_bytes(tmp_path / name, b"mine")
    before = set(tmp_path.rglob("*"))
    assert run("sweep", Folder(tmp_path)) == 2
    assert name.partition("/")[0] in capsys.readouterr().err
    assert (set(tmp_path.rglob("*")), (tmp_path / name).read_text()) == (before, "mine")


def test_the_last_rule_holds_until_it_is_changed(folder):
    assert run("report", folder, NOTHING_FITS) == 1
    assert [run("report", folder, "check.factor=2"), run("report", folder), run("resume", folder)] == [1, 1, 1]
    report = files.read(folder.report_json, Report)
    assert (report.select.memory_gb, report.check.factor) == (0.001, 2)
    assert_no_winner(folder)
    assert run("report", folder, NOTHING_FITS) == 1
    assert [run("resume", folder, "select.memory_gb=null"), run("report", folder)] == [0, 0]


def test_a_rule_given_while_the_sweep_runs_holds(folder, monkeypatch):
    monkeypatch.setattr(sweep, "drive", lambda *_: run("report", folder, NOTHING_FITS))
    assert run("resume", folder) == 1


def test_a_folder_of_format_1_keeps_the_rule_of_its_last_report(folder):
    run("report", folder, NOTHING_FITS)
    folder.rule.unlink()
    files.write(folder.manifest, json.loads(folder.manifest.read_text()) | {"format": 1})
    assert run("resume", folder) == 1


def test_a_new_command_names_the_limit_that_it_lifts(folder, capsys):
    run("report", folder, NOTHING_FITS)
    assert run("sweep", folder) == 0
    assert "select.memory_gb from 0.001 to None" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["resume", "sweep"])
def test_a_killed_driver_leaves_no_earlier_winner(folder, monkeypatch, command):
    monkeypatch.setattr(sweep, "drive", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        run(command, folder)
    assert not folder.report_json.exists()
    assert_no_winner(folder)


def test_a_full_disk_keeps_the_winner_only_if_it_still_holds(folder, monkeypatch):
    def no_space(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", no_space)
    assert run("report", folder) == 1
    assert sweeper.load_winner(folder.path)
    assert run("report", folder, NOTHING_FITS) == 1
    assert_no_winner(folder)


@pytest.mark.parametrize("role", ["reference", "baseline"])
@pytest.mark.parametrize("name", ["result.json", "sketches.safetensors", "sketches-later.safetensors"])
def test_a_damaged_cell_is_named_and_runs_again(folder, capsys, role, name):
    cut_short(path := cell_of(folder, role).path / name)
    cell_of(folder, "baseline").distances.unlink()
    assert (run("status", folder), run("report", folder)) == (0, 1)
    assert str(path) in capsys.readouterr().out
    assert run("resume", folder) == 0
    assert [each.name for each in folder.path.glob("superseded/*")] == [f"{path.parent.name}.1"]


@pytest.mark.parametrize("content", [b"", b'{"between": ["\xff"]}', b"[]"])
def test_damaged_caches_and_reports_are_rebuilt(folder, content):
    paths = cell_of(folder, "baseline").distances, folder.report_json, folder.winner
    whole = [path.read_bytes() for path in paths]
    for path in paths:
        path.write_bytes(content)
    assert run("report", folder) == 0
    assert [path.read_bytes() for path in paths] == whole


def test_the_same_command_repairs_a_damaged_manifest_and_keeps_the_cells(folder):
    cut_short(folder.manifest)
    assert (run("resume", folder), run("sweep", folder)) == (2, 0)
    assert not list(folder.path.glob("superseded/*"))


@pytest.mark.parametrize("part", ["", "workloads"])
def test_a_read_only_folder_is_named_as_the_cause(folder, capsys, part):
    path = folder.path / part
    if subprocess.run(["mount", "--bind", "-o", "ro", path, path], capture_output=True).returncode:
        pytest.skip("a read-only mount needs Linux and root")
    try:
        assert (run("status", folder), run("report", folder)) == (0, 0)
        for command in ["resume"] if part else ["resume", "cancel", "sweep"]:
            capsys.readouterr()
            assert run(command, folder) == 2
            assert "read-only" in capsys.readouterr().err.lower()
    finally:
        subprocess.run(["umount", path], check=True)


def test_a_chat_template_that_prints_the_time_makes_no_finished_cell_run_again(tmp_path):
    model, data, folder = save(build_model("llama"), tmp_path / "model"), tmp_path / "chats.jsonl", tmp_path / "out"
    (model / "chat_template.jinja").write_text("{{ strftime_now('%Y-%m-%d %X.%f') }}" + PLAIN_TEMPLATE)
    chats = ([{"role": "user", "content": "Count."}, {"role": "assistant", "content": "1 " * n}] for n in range(1, 30))
    data.write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    command = [*QUICK, f"model={model}", f"data={data}", f"hydra.sweep.dir={folder}"]
    assert main(command) == 0
    before, manifest = finished(folder), Folder(folder).read_manifest()
    assert f"{manifest.began:%Y-%m-%d %X.%f}" in manifest.studies[0].prepared.preview[-1]
    assert before
    for again in (["resume", str(folder)], command):
        assert main(again) == 0
        assert finished(folder) == before

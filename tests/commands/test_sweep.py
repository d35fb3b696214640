"""Dry runs, and stopping, resuming and widening a sweep with real processes."""

import os
import signal
import subprocess

import pytest
from command import OUT, finished, hung_processes, patches, report_in, run, start, wait_for
from lab import QUICK, row, rows

from sweeper.cli import main
from sweeper.launch.processes import is_alive


def test_ctrl_c_sigkill_and_cancel_each_keep_what_is_finished(tmp_path):
    def cancel(driver):
        assert "running" in run("status", "out", cwd=tmp_path).stdout.splitlines()[-1]
        assert "A sweep is running" in run("resume", "out", cwd=tmp_path).stderr
        assert run("cancel", "out", cwd=tmp_path).returncode == 0

    stops = [lambda driver: os.killpg(driver.pid, signal.SIGINT), lambda driver: driver.kill(), cancel]
    arguments, kept = (*QUICK, OUT, *patches("hangs")), None
    for stop, status in zip(stops, (130, -signal.SIGKILL, 130), strict=True):
        driver = start(*arguments, cwd=tmp_path)
        processes = hung_processes(tmp_path)
        kept = kept or finished(tmp_path / "out")
        stop(driver)
        assert "Traceback" not in driver.communicate()[0]
        assert driver.returncode == status
        wait_for(lambda left=processes: not any(map(is_alive, left)), seconds=20)
        shown = run("status", "out", cwd=tmp_path).stdout
        assert "2 ok, 1 cancelled" in shown
        assert "sweeper resume out" in shown
        (tmp_path / "pids").unlink()
        arguments = "resume", "out"

    (tmp_path / "release").touch()
    assert run("resume", "out", cwd=tmp_path).returncode == 0
    assert row(report_in(tmp_path / "out")).verdict == "equivalent"
    assert len(kept) == 2
    assert kept.items() < finished(tmp_path / "out").items()


def test_after_a_full_disk_resume_runs_only_the_rest(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=20m", "none", disk], capture_output=True).returncode:
        pytest.skip("a small disk cannot be mounted: that needs Linux and root")
    try:
        done = run(*QUICK, "hydra.sweep.dir=disk/out", *patches("fills_the_disk"), cwd=tmp_path)
        assert done.returncode == 1
        assert "No space left on device" in done.stderr
        assert "Traceback" not in done.stderr
        kept = finished(disk / "out")
        (disk / "filler").unlink()
        (tmp_path / "release").touch()
        assert run("resume", "disk/out", cwd=tmp_path).returncode == 0
        assert len(kept) == 2
        assert kept.items() < finished(disk / "out").items()
    finally:
        subprocess.run(["umount", disk], check=True)


def test_a_wider_grid_adds_only_its_new_cells_and_changed_code_runs_again(tmp_path):
    def change_helper(line):
        (tmp_path / "helper.py").write_text(f"import os\ndef change(weight): {line}")

    (tmp_path / "rows.jsonl").write_text('{"text": "a relative path"}')
    (tmp_path / "mine.py").write_text("import helper\ndef patch(m): helper.change(m.model.norm.weight.data); m.x = 1")
    arguments = *QUICK, OUT, "data=rows.jsonl", "kernels.patch=mine.patch"
    change_helper("os.abort()")
    run(*arguments, cwd=tmp_path)
    assert row(report_in(tmp_path / "out")).status == "crashed"
    first = finished(tmp_path / "out")

    change_helper("pass")
    run(*arguments, "precision=fp32,tf32", cwd=tmp_path)
    assert finished(tmp_path / "out").items() > first.items()
    assert [cell.verdict for cell in rows(report_in(tmp_path / "out"))] == ["equivalent", "unchecked"]

    change_helper("weight *= 1.5")
    run("resume", ".", cwd=tmp_path / "out")  # from another folder
    assert row(report_in(tmp_path / "out"), "precision=fp32").verdict == "different"
    assert len(first.items() & finished(tmp_path / "out").items()) == 2


def test_a_dry_run_shows_the_cells_and_an_example_and_writes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text("Question;Answer\n[red]Why?;Because.\n")
    assert main(["data=rows.csv", "precision=bf16", "--dry-run"]) == 0
    shown = capsys.readouterr().out
    assert all(words in shown for words in ("yardstick", "4 cells", "[red]Why?⟦Because."))
    assert [path.name for path in tmp_path.iterdir()] == ["rows.csv"]

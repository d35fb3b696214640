"""Dry runs, and stopping, resuming and widening a sweep with real processes."""

import os
import signal
import subprocess

import pytest
from command import OUT, finished, hung_processes, patches, report_in, run, start, wait_for
from lab import QUICK, TASK, head_start, row, rows

from sweeper.launch.processes import is_alive


@pytest.mark.slow
def test_ctrl_c_sigkill_and_cancel_each_keep_what_is_finished(run_here, tmp_path):
    def cancel(driver):
        assert "running" in run_here("status", "out").stdout.splitlines()[-1]
        assert "A sweep is running" in run_here("resume", "out").stderr
        assert run_here("cancel", "out").returncode == 0

    stops = [lambda driver: os.killpg(driver.pid, signal.SIGINT), lambda driver: driver.kill(), cancel]
    head_start(tmp_path / "out", TASK, roles=["reference"])
    arguments, kept = (*QUICK, TASK, OUT, *patches("hangs")), None
    for stop, status in zip(stops, (130, -signal.SIGKILL, 130), strict=True):
        driver = start(*arguments, cwd=tmp_path)
        processes = hung_processes(tmp_path)
        kept = kept or finished(tmp_path / "out")
        stop(driver)
        assert "Traceback" not in driver.communicate()[0]
        assert driver.returncode == status
        wait_for(lambda left=processes: not any(map(is_alive, left)), seconds=20)
        shown = run_here("status", "out").stdout
        assert "2 ok, 1 cancelled" in shown
        assert "sweeper resume out" in shown
        (tmp_path / "pids").unlink()
        arguments = "resume", "out"

    (tmp_path / "release").touch()
    assert run_here("resume", "out").returncode == 0
    assert row(report_in(tmp_path / "out")).verdict == "equivalent"
    assert len(kept) == 2
    assert kept.items() < finished(tmp_path / "out").items()


@pytest.mark.slow
def test_after_a_full_disk_resume_runs_only_the_rest(run_here, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=20m", "none", disk], capture_output=True).returncode:
        pytest.skip("a small disk cannot be mounted: that needs Linux and root")
    try:
        head_start(disk / "out", TASK)
        done = run_here(*QUICK, TASK, "hydra.sweep.dir=disk/out", *patches("fills_the_disk"))
        assert done.returncode == 1
        assert "No space left on device" in done.stderr
        assert "Traceback" not in done.stderr
        kept = finished(disk / "out")
        (disk / "filler").unlink()
        (tmp_path / "release").touch()
        assert run_here("resume", "disk/out").returncode == 0
        assert len(kept) == 2
        assert kept.items() < finished(disk / "out").items()
    finally:
        subprocess.run(["umount", disk], check=True)


@pytest.mark.slow
def test_a_wider_grid_adds_only_its_new_cells_and_changed_code_runs_again(run_here, tmp_path, monkeypatch):
    def change_helper(line):
        (tmp_path / "helper.py").write_text(f"import os\ndef change(weight): {line}")

    (tmp_path / "rows.jsonl").write_text('{"text": "a relative path"}')
    (tmp_path / "mine.py").write_text("import helper\ndef patch(m): helper.change(m.model.norm.weight.data); m.x = 1")
    arguments = *QUICK, OUT, "data=rows.jsonl", "kernels.patch=mine.patch"
    head_start(tmp_path / "out", "data=rows.jsonl")
    monkeypatch.syspath_prepend(tmp_path)
    change_helper("os.abort()")
    run_here(*arguments)
    assert row(report_in(tmp_path / "out")).status == "crashed"
    first = finished(tmp_path / "out")

    change_helper("pass")
    run_here(*arguments, "precision=fp32,tf32")
    assert finished(tmp_path / "out").items() > first.items()
    assert [cell.verdict for cell in rows(report_in(tmp_path / "out"))] == ["equivalent", "unchecked"]

    change_helper("weight *= 1.5")
    run("resume", ".", cwd=tmp_path / "out")  # from another folder
    assert row(report_in(tmp_path / "out"), "precision=fp32").verdict == "different"
    assert len(first.items() & finished(tmp_path / "out").items()) == 2


def test_a_dry_run_shows_the_cells_and_an_example_and_writes_nothing(run_here, tmp_path):
    (tmp_path / "rows.csv").write_text("Question;Answer\n[red]Why?;Because.\n")
    done = run_here("data=rows.csv", "precision=bf16", "--dry-run")
    assert done.returncode == 0
    assert all(words in done.stdout for words in ("yardstick", "4 cells", "[red]Why?⟦Because."))
    assert [path.name for path in tmp_path.iterdir()] == ["rows.csv"]

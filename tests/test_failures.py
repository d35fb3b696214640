"""Cells and drivers that end badly, with real processes on the local launcher."""

import csv
import os
import signal
import subprocess

import psutil
import pytest
from browser import opened
from command import report_in, run, start, wait_for
from lab import QUICK, head_start, row, rows

from sweeper.launch.processes import is_alive

SECRET = "hf_a1b2c3d4e5f6"
OUT = "hydra.sweep.dir=out"
MISHAPS = {
    "raises": ("crashed", "ValueError: <script>", "Traceback"),
    "segfaults": ("crashed", "signal 11", "Segmentation fault"),
    "exits": ("crashed", "exited with status 0", "leaving early"),
    "runs_out_of_cuda_memory": ("oom", "CUDA out of memory", "OutOfMemoryError"),
    "is_killed": ("oom", "SIGKILL", ""),
    "loses_its_supervisor": ("lost", "without a result", ""),
}
shares_a_sweep = pytest.mark.xdist_group("mishaps")


def patches(*names):
    return "kernels=custom", "kernels.patch=" + ",".join(f"mishaps.{name}" for name in names)


def hung_processes(home):
    wait_for((home / "pids").exists)
    return [psutil.Process(int(pid)) for pid in (home / "pids").read_text().split()]


def finished(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("cells/*/result.json") if '"ok"' in path.read_text()}


@pytest.fixture(scope="module")
def mishaps(tmp_path_factory):
    home = tmp_path_factory.mktemp("mishaps")
    head_start(home / "out")
    overrides = *QUICK, OUT, *patches(*MISHAPS, "is_preempted_once"), "launcher.retries=1"
    done = run(*overrides, cwd=home, MY_API_TOKEN=SECRET)
    assert done.returncode == 0, done.stderr
    return home / "out", done


@shares_a_sweep
@pytest.mark.parametrize("name", MISHAPS)
def test_each_mishap_gets_its_status_and_its_log(mishaps, name):
    (folder, done), (status, reason, logged) = mishaps, MISHAPS[name]
    cell = row(report_in(folder), f"kernels.patch=mishaps.{name}")
    assert cell.status == status
    assert reason in cell.reason
    assert logged in (cell.log_tail or "")
    assert (folder / cell.log).is_file()
    assert f"out/{cell.log}" in done.stdout


@shares_a_sweep
def test_preempted_and_lost_cells_are_retried_a_bounded_number_of_times(mishaps):
    workload = report_in(mishaps[0])
    retried = [row(workload, f"kernels.patch=mishaps.{name}") for name in ("is_preempted_once", "loses_its_supervisor")]
    assert retried[0].verdict == "equivalent"
    assert {path.name for path in mishaps[0].glob("superseded/*")} == {f"{cell.id}.1" for cell in retried}


@shares_a_sweep
def test_no_secret_is_written_and_users_text_stays_text(mishaps):
    folder, done = mishaps
    assert not [path for path in folder.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]
    assert "the token is ****" in row(report_in(folder), "kernels.patch=mishaps.raises").log_tail
    assert "[bold red]\\x1b[2J" in done.stdout
    assert "\x1b" not in done.stdout + done.stderr
    assert len(list(csv.DictReader((folder / "report.csv").read_text().splitlines()))) == len(MISHAPS) + 3


@shares_a_sweep
def test_the_page_shows_failures_with_their_logs(mishaps):
    with opened(mishaps[0] / "report.html") as page:
        assert page.locator("details").count() == len(MISHAPS)
        assert "Segmentation fault" in page.inner_text("body")
        assert "<script>document.title" in page.inner_text("body")
        assert page.title() != "taken"


def test_a_hung_cell_times_out_and_leaves_no_process(tmp_path):
    head_start(tmp_path / "out")
    driver = start(*QUICK, OUT, *patches("hangs"), "launcher.timeout_s=30", cwd=tmp_path)
    processes = hung_processes(tmp_path)
    driver.communicate()
    cell = row(report_in(tmp_path / "out"))
    assert (driver.returncode, cell.status) == (0, "timeout")
    assert "still loading after 30 s" in cell.reason
    assert not any(map(is_alive, processes))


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

"""Cells that end badly, with real processes on the local launcher."""

import csv
from contextlib import suppress

import psutil
import pytest
from browser import opened
from command import OUT, patches, report_in, run
from lab import QUICK, TASK, head_start, row

from sweeper.launch.processes import is_alive
from sweeper.launch.supervisor import temporary_folder
from sweeper.records import Folder

SECRET = "hf_a1b2c3d4e5f6"
MISHAPS = {
    "raises": ("crashed", "ValueError: <script>", "Traceback"),
    "segfaults": ("crashed", "signal 11", "Segmentation fault"),
    "exits": ("crashed", "exited with status 0", "leaving early"),
    "runs_out_of_cuda_memory": ("oom", "CUDA out of memory", "OutOfMemoryError"),
    "is_killed": ("oom", "SIGKILL", ""),
    "loses_its_supervisor": ("lost", "without a result", ""),
}
shares_a_sweep = pytest.mark.xdist_group("mishaps")


@pytest.fixture(scope="module")
def mishaps(tmp_path_factory):
    home = tmp_path_factory.mktemp("mishaps")
    head_start(home / "out", TASK)
    overrides = *QUICK, TASK, OUT, *patches(*MISHAPS, "is_preempted_once"), "launcher.retries=1"
    done = run(*overrides, cwd=home, MY_API_TOKEN=SECRET)
    assert done.returncode == 0, done.stderr
    return home / "out", done


@shares_a_sweep
@pytest.mark.parametrize("name", MISHAPS)
@pytest.mark.slow
def test_each_mishap_gets_its_status_and_its_log(mishaps, name):
    (folder, done), (status, reason, logged) = mishaps, MISHAPS[name]
    cell = row(report_in(folder), f"kernels.patch=mishaps.{name}")
    assert cell.status == status
    assert reason in cell.reason
    assert logged in (folder / cell.log).read_text()
    assert (folder / cell.log).stat().st_mode & 0o777 == 0o600
    assert not temporary_folder(Folder(folder).cell(cell.id)).exists()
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
    assert "the token is ****" in (folder / row(report_in(folder), "kernels.patch=mishaps.raises").log).read_text()
    assert "[bold red]\\x1b[2J" in done.stdout
    assert "\x1b" not in done.stdout + done.stderr
    assert len(list(csv.DictReader((folder / "report.csv").read_text().splitlines()))) == len(MISHAPS) + 3


@shares_a_sweep
def test_the_page_shows_failures_with_their_errors_and_no_other_output(mishaps):
    with opened(mishaps[0] / "report.html") as page:
        assert page.locator(".failure").count() == len(MISHAPS)
        assert "Segmentation fault" in page.inner_text("body")
        assert "leaving early" not in page.inner_text("body")
        assert "<script>document.title" in page.inner_text("body")
        assert page.title() != "taken"


@pytest.mark.slow
def test_a_hung_cell_times_out_and_leaves_no_process(run_here, tmp_path):
    head_start(tmp_path / "out", TASK)
    done = run_here(*QUICK, TASK, OUT, *patches("hangs"), "launcher.timeout_s=15")
    cell = row(report_in(tmp_path / "out"))
    assert (done.returncode, cell.status) == (0, "timeout")
    assert "still loading after 15 s" in cell.reason
    for pid in (tmp_path / "pids").read_text().split():
        with suppress(psutil.NoSuchProcess):
            assert not is_alive(psutil.Process(int(pid)))

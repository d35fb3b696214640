"""The time that a sweep has left, from finished cells whose times the test sets."""

import shutil

import pytest
from command import ROOT

from sweeper.cli import main
from sweeper.launch import locks
from sweeper.launch.progress import Progress
from sweeper.launch.time_left import time_left
from sweeper.records import Folder, SearchSpace, files


@pytest.fixture
def sweep(tmp_path):
    """Five cells took ten minutes each, and two were unsupported after a second."""
    folder = Folder(shutil.copytree(ROOT / "tests/released/folder", tmp_path / "out"))
    manifest = folder.read_manifest()
    for place in (folder.cell(cell.id) for cell in manifest.cells):
        result = place.read_result()
        result.total_s = 600 if result.status == "ok" else 1
        files.write(place.result, result)
    return folder, manifest


def test_cells_that_run_together_take_the_time_of_one(sweep):
    assert [time_left(*sweep, "abc", at_once) for at_once in (1, 2, 8)] == [
        f"about {minutes}.0 min left" for minutes in (30, 20, 10)
    ]
    assert time_left(*sweep, [], 1) is None


def test_a_search_counts_its_moves_within_its_allowance(sweep):
    study = sweep[1].studies[0]
    study.cells.sort(key=lambda cell: cell.competes)
    study.request.search = SearchSpace(["memory"] * 9, [], minutes=None)
    assert time_left(*sweep, [], 4) == "up to 1.5 hours left"
    study.request.search.minutes = 70
    assert time_left(*sweep, [], 4) == "up to 20.0 min left"


@pytest.mark.parametrize("role", ["twin", "rematch", "sizing"])
def test_a_search_in_its_last_checks_counts_no_moves(sweep, role):
    study = sweep[1].studies[0]
    study.request.search, study.cells[-1].roles = SearchSpace(["memory"] * 9, [], minutes=None), [role]
    assert time_left(*sweep, ["the last"], 1) == "about 10.0 min left"
    assert time_left(*sweep, [], 1) is None


def test_a_search_counts_its_moves_although_an_earlier_sweep_left_a_twin_last(sweep):
    study = sweep[1].studies[0]
    study.request.search, study.cells[-1].roles = SearchSpace(["memory"] * 2, [], minutes=None), ["twin"]
    assert time_left(*sweep, [study.find("baseline").id], 1) == "up to 30.0 min left"


def test_progress_and_status_show_it(sweep, capsys):
    folder, manifest = sweep
    done, *waiting = (cell.id for cell in manifest.cells[:3])
    for cell_id in waiting:
        folder.cell(cell_id).result.unlink()
    with Progress(folder, manifest) as progress:
        progress.expect([done, *waiting])
        progress.update(set(waiting))
    assert capsys.readouterr().err == "[1/3] reference: ok, took 600 s; about 20.0 min left\n"
    with locks.driving(folder):
        main(["status", str(folder.path)])
    assert "The sweep is running, with about 20.0 min left." in capsys.readouterr().out

"""Which cells of a folder are kept, and which run again."""

import pytest

from sweeper.cell import measure


def test_a_later_stage_takes_up_what_an_older_sweep_left_in_the_folder(lab):
    """As when the folder has served another workload in between, and its manifest lists that one's cells."""
    grid = "model=llama", "baseline.precision=bf16", "precision=bf16"
    first, folder = lab.sweep(*grid), lab.folder
    results = {path: path.read_bytes() for path in folder.path.glob("cells/*/result.json")}
    assert any("twin" in cell.roles for cell in first.cells)
    lab.plan(*grid)
    lab.folder = folder
    assert lab.finish() == first
    assert results == {path: path.read_bytes() for path in folder.path.glob("cells/*/result.json")}


@pytest.mark.parametrize(("crowded", "runs"), [((), 1), (("candidate",), 3), (("baseline", "candidate"), 1)])
@pytest.mark.slow
def test_a_move_is_timed_again_if_other_work_came_since_its_parent(lab, monkeypatch, crowded, runs):
    ran, own = [], measure.measure

    def measured(job, *arguments):
        result = own(job, *arguments)
        if job.cell.competes:
            result.speed.crowded = job.cell.roles[0] in crowded
            ran.append(job.cell.roles[0])
        return result

    monkeypatch.setattr(measure, "measure", measured)
    lab.sweep("+experiment=auto", "search.moves=[[batching\\=packed]]", "launcher.retries=2")
    assert ran == ["baseline", *["candidate"] * runs]

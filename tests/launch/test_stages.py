"""Which cells of a folder are kept, and which run again."""

import pytest
from lab import InProcess

from sweeper.launch.stages import stage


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
def test_a_move_is_timed_again_if_other_work_came_since_its_parent(lab, crowded, runs):
    lab.plan("+experiment=auto", "search.moves=[[batching\\=packed]]", "launcher.retries=2")
    ran = []
    while cell_ids := stage(lab.folder, lab.manifest):
        InProcess(lab.folder).submit(cell_ids)
        for cell in lab.manifest.cells:
            if cell.id in cell_ids and cell.competes:
                lab.retime(cell.id, 1, crowded=cell.roles[0] in crowded)
                ran.append(cell.roles[0])
    assert ran == ["baseline", *["candidate"] * runs]

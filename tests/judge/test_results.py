"""Speeds that can be compared, though a search stops some cells after their first step."""

from dataclasses import replace

import pytest
from lab import InProcess

from sweeper.launch.progress import outcome
from sweeper.launch.stages import stage
from sweeper.records import files


@pytest.fixture
def stopped(lab):
    """A real cell, tried on a baseline whose first step no cell can match and whose second takes an hour."""
    study = lab.plan("+experiment=auto", "search.moves=[[batching\\=packed]]", "timing.steps=2", "launcher.retries=0")
    for _ in ("reference", "baseline"):
        InProcess(lab.folder, goes_on=False).submit(stage(lab.folder, lab.manifest))
    set_passes(lab, study.find("baseline"), [1e-6, 3600])
    lab.finish()
    (cell,) = (cell for cell in study.cells if cell.parent)
    set_passes(lab, cell, [2e-6])
    return cell


def set_passes(lab, cell, steps_s):
    result = (place := lab.folder.cell(cell.id)).read_result()
    assert len(result.speed.step_tokens) == len(steps_s)
    result.speed = replace(result.speed, passes_s=[steps_s] * 2, crowded=False)
    files.write(place.result, result)


@pytest.mark.parametrize("has_parent", [True, False])  # it has none in a later sweep that names its setup
@pytest.mark.slow
def test_twice_the_time_on_the_first_step_is_half_the_speed(lab, stopped, has_parent):
    stopped.parent = stopped.parent if has_parent else None
    report = lab.report()
    assert report.winner == report.baseline
    assert report.cell(stopped.id).speedup == pytest.approx(0.5)
    assert report.cell(stopped.id).reason.endswith("stopped early, so its speed is projected from its first step")
    assert outcome(lab.folder.cell(stopped.id).read_result(), "tokens").startswith("stopped early, at ")

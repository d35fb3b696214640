"""Interleaved re-timing, with real processes."""

import pytest
from lab import TASK, row

pytestmark = [pytest.mark.xdist_group("ranks"), pytest.mark.usefixtures("forked_ranks")]


@pytest.mark.parametrize("parallel", ["none", "zero"])
@pytest.mark.slow
def test_real_retiming_corrects_a_first_timing_that_misled(lab, parallel, monkeypatch):
    monkeypatch.setattr("sweeper.worker.retiming.SHORTEST_TURN_S", 0.01)
    workload = lab.sweep(TASK, "kernels.patch=patches.naps", f"parallel={parallel}", f"baseline.parallel={parallel}")
    lab.retime(workload.baseline, 1.5)
    lab.retime(row(workload).id, 1)
    assert lab.report().winner == row(workload).id

    workload = retimed(lab)
    assert workload.winner == workload.baseline
    assert all(cell.retimed for cell in workload.cells if cell.competes)
    assert row(workload).speedup < 1


def test_a_cell_that_fails_in_retiming_is_named_and_the_first_timings_stand(lab):
    workload = lab.sweep("kernels.patch=mishaps.fails_in_a_rematch")
    for cell_id in (workload.baseline, row(workload).id):
        lab.retime(cell_id, 1)
    workload = retimed(lab)
    job = row(workload, role="rematch")
    assert (job.status, job.reason.partition(":")[0]) == ("oom", row(workload).id)
    assert workload.winner == workload.baseline
    assert any("were not re-timed" in warning for warning in workload.warnings)


def retimed(lab):
    lab.manifest.settings.timing.rematch_seconds = 1
    return lab.finish()

"""Noise must not win."""

import os
import subprocess
import time
from copy import deepcopy
from statistics import geometric_mean

import numpy as np
import pytest
from lab import Lab, row

from sweeper import statistics
from sweeper.config import DeviceKind, Launcher, LauncherKind, Settings, Timing
from sweeper.judge.results import StudyResults
from sweeper.judge.study import judge
from sweeper.launch import sbatch
from sweeper.plan.cells import plan_study
from sweeper.plan.stages import next_stage
from sweeper.records.manifest import Job
from sweeper.records.results import Distances, Fingerprints, Memory, Result, Speed
from sweeper.report.outputs import gather
from sweeper.worker.process import Rank
from sweeper.worker.timing import CpuContention, RetimedCell

SWEEPS = 400


class Machine:
    """Each timing is off by 5%, on top of a speed that wanders by as much over a few dozen timings."""

    def __init__(self, seed, luck):
        """Each process is also off by `luck`, for as long as it lives."""
        self.random, self.drift, self.luck = np.random.default_rng(seed), 0.0, luck

    def time(self, speed):
        self.drift = 0.98 * self.drift + self.random.normal(0, 0.01)
        return np.exp(self.drift + self.random.normal(0, 0.05)) / speed

    def run(self, cell, speeds, prepared):
        result = Result("ok", machine=prepared.machine)
        speeds = {key: speed * np.exp(self.random.normal(0, self.luck)) for key, speed in speeds.items()}
        if cell.contenders:
            result.rounds, result.cycle = {key: [] for key in cell.contenders}, 2
            while not statistics.settled(result, prepared.machine.kind):
                for key in statistics.order(cell.contenders, len(result.rounds[cell.contenders[0]])):
                    result.rounds[key].append(self.time(speeds[key]))
            return result
        result.fingerprints = Fingerprints("w", "e", "g")
        if cell.timing:
            for _ in range(30):  # starting a process takes a while
                self.time(1)
            passes = [[self.time(speeds[cell.id]) for _ in range(2)] for _ in range(2)]
            result.speed, result.memory = Speed([100, 100], [1, 1], passes, 0), Memory(1, None)
        return result


@pytest.fixture(scope="module")
def winners(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("noise"))

    def simulate(*setups, sweeps=SWEEPS, luck=0):
        """Each setup is a list of overrides and its true speed. Yields each sweep's winner: 0 is the baseline."""
        named = {str(index): {"use": use} for index, (use, _) in enumerate(setups)}
        lab.option("experiment", "listed", {"setups": named}, "# @package _global_\n")
        planned, settings = lab.plan("+experiment=listed", "timing.rematch_seconds=60"), lab.manifest.settings
        ids = [cell.id for cell in planned.cells if cell.competes]
        speeds = dict(zip(ids, [1, *(speed for _, speed in setups)], strict=True))
        exact = dict.fromkeys(ids, Distances([], 0, 0, [], ["w"], [1], [1], [1], [0], []))
        for seed in range(sweeps):
            machine = Machine(seed, luck)
            evidence = StudyResults(plan_study(planned.request, planned.prepared, settings), {}, exact)
            while cells := next_stage(evidence, settings):
                evidence.study.cells += [cell for cell in cells if cell.contenders]
                evidence.by_cell |= {cell.id: machine.run(cell, speeds, planned.prepared) for cell in cells}
            yield ids.index(judge(evidence, settings).winner)

    return simulate


@pytest.mark.parametrize(("count", "luck"), [(1, 0), (6, 0), (3, 0.04)])
def test_identical_setups_beat_the_baseline_in_at_most_1_percent_of_sweeps(winners, count, luck):
    setups = [([f"budget={100 + index}"], 1) for index in range(count)]
    assert np.mean([winner != 0 for winner in winners(*setups, luck=luck)]) <= 0.01


@pytest.mark.parametrize("others", [0, 3])
def test_a_true_gain_of_10_percent_wins_in_at_least_95_percent(winners, others):
    setups = [(["budget=99"], 1.1)] + [([f"budget={100 + index}"], 1) for index in range(others)]
    assert np.mean([winner == 1 for winner in winners(*setups)]) >= 0.95


def test_a_tie_goes_to_the_plainer_setup(winners):
    setups = (["budget=99", "fusion=all", "attention=eager"], 2), (["budget=99"], 2)
    assert np.mean([winner == 2 for winner in winners(*setups, sweeps=100)]) >= 0.95


def test_a_lead_that_differs_from_step_to_step_is_no_noise():
    rounds = {"cudnn": [1.359, 1.405, 1.364, 1.402], "flash": [1.417, 1.538, 1.414, 1.521]}  # from an H100
    assert statistics.settled(Result("ok", rounds=rounds, cycle=2), DeviceKind.cuda)
    assert not statistics.settled(Result("ok", rounds=rounds, cycle=4), DeviceKind.cuda)  # no step has come twice


def test_steps_count_alike_however_often_each_came():
    heat = Result("ok", rounds={"cell": [1] * 10, "baseline": [16, 1, 1, 1] * 2 + [16, 1]}, cycle=4)
    assert statistics.paired([heat], "cell", "baseline").value == pytest.approx(2)


@pytest.mark.parametrize("read_as", [0.72, 1.38])
def test_a_lead_that_a_shared_cpu_can_fake_is_timed_again(lab, read_as):
    workload = lab.sweep("budget=100")
    lab.retime(workload.baseline, 1)
    lab.retime(row(workload).id, 1 / read_as)
    assert set(lab.report().awaiting_rematch) == {workload.baseline, row(workload).id}


@pytest.fixture(scope="module")
def close_race(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("close"))
    workload = lab.sweep("budget=100,101")
    for cell in workload.cells:
        if cell.competes:
            lab.retime(cell.id, 1)
    lab.manifest.settings.timing.rematch_seconds = 1
    return lab, row(workload, "budget=100").id


@pytest.mark.parametrize(
    ("gains", "wins"),
    [([1.02], False), ([2], True), ([1.09, 0.95], False), ([1.15] * 3, True), ([1.04] * Timing.heats, False)],
)
def test_heats_go_on_only_while_a_lead_is_passed_over_as_noise(close_race, gains, wins):
    lab, candidate = close_race
    evidence, settings = gather(lab.folder, deepcopy(lab.manifest.studies[0])), lab.manifest.settings
    for index, gain in enumerate(gains):
        (heat,) = next_stage(evidence, settings)
        assert len(heat.contenders) == (2 if index else 3)  # the other candidate has shown no lead
        evidence.study.cells.append(heat)
        rounds = {key: [1 / gain if key == candidate else 1] * 4 for key in heat.contenders}
        evidence.by_cell[heat.id] = Result("ok", rounds=rounds)
    assert not next_stage(evidence, settings)
    workload = judge(evidence, settings)
    assert (workload.winner == candidate, workload.awaiting_rematch) == (wins, [])
    assert workload.cell(candidate).speedup == pytest.approx(geometric_mean(gains))


def test_a_wide_lead_is_timed_again_only_if_a_timing_was_unsteady_or_crowded(lab):
    workload = lab.sweep("budget=100")
    lab.retime(row(workload).id, 1)

    def with_baseline(**changes):
        lab.retime(workload.baseline, 4, **changes)
        return lab.report()

    assert not with_baseline().awaiting_rematch
    assert not with_baseline().warnings
    assert len(with_baseline(passes_s=[[1], [2], [9]]).awaiting_rematch) == 2
    assert len(with_baseline(crowded=True).awaiting_rematch) == 2
    assert any("CPU contention slowed" in warning for warning in with_baseline(crowded=True).warnings)


def test_a_rematch_restores_the_speed_of_a_crowded_baseline(lab):
    workload = lab.sweep("budget=100")
    lab.retime(row(workload).id, 1)
    lab.retime(workload.baseline, 8, crowded=True)
    evidence = gather(lab.folder, lab.manifest.studies[0])
    lab.manifest.settings.timing.rematch_seconds = 1
    evidence.study.cells += (due := next_stage(evidence, lab.manifest.settings))
    evidence.by_cell[due[0].id] = Result("ok", rounds={key: [1] * 4 for key in due[0].contenders})
    workload = judge(evidence, lab.manifest.settings)
    assert workload.winner == workload.baseline
    assert workload.cell(workload.baseline).tokens_per_s == pytest.approx(1000)


def test_waiting_for_a_core_counts_as_crowding_and_sleeping_does_not():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    other = subprocess.Popen(["sh", "-c", "while :; do :; done"])  # it inherits the one core
    try:
        crowding, end = CpuContention(), time.monotonic() + 1
        while time.monotonic() < end:
            pass
        assert crowding.seen()
        crowding = CpuContention()
        time.sleep(1)
        assert not crowding.seen()
    finally:
        os.sched_setaffinity(0, cores)
        other.kill()
        other.wait()


@pytest.mark.parametrize("parallel", ["none", "zero"])
def test_a_real_rematch_undoes_a_first_timing_that_misled(lab, parallel, monkeypatch):
    monkeypatch.setattr("sweeper.worker.retiming.SHORTEST_TURN_S", 0.01)
    workload = lab.sweep("kernels.patch=patches.sleeps", f"parallel={parallel}", f"baseline.parallel={parallel}")
    lab.retime(workload.baseline, 1.5)
    lab.retime(row(workload).id, 1)
    assert lab.report().winner == row(workload).id

    workload = rematched(lab)
    assert workload.winner == workload.baseline
    assert all(cell.retimed for cell in workload.cells if cell.competes)
    assert row(workload).speedup < 1


def test_a_contender_that_fails_is_named_and_the_first_timings_stand(lab):
    workload = lab.sweep("kernels.patch=mishaps.fails_in_a_rematch")
    for cell_id in (workload.baseline, row(workload).id):
        lab.retime(cell_id, 1)
    workload = rematched(lab)
    rematch = row(workload, role="rematch")
    assert (rematch.status, rematch.reason.partition(":")[0]) == ("oom", row(workload).id)
    assert workload.winner == workload.baseline
    assert any("were not re-timed" in warning for warning in workload.warnings)


def rematched(lab):
    lab.manifest.settings.timing.rematch_seconds = 1
    return lab.finish()


def test_a_parked_contender_holds_no_weights_and_trains_as_if_it_had_stayed(lab):
    study = lab.plan("model=qwen3", "adapter=full", "optimizer.lr=0.01")  # with tied weights
    job, steps = Job(study.find("baseline"), study.prepared, "", ""), lab.folder.read_steps(study.prepared.id).timed
    stays, parks = (RetimedCell(job, steps, Rank(0, 1, ""), park) for park in (False, True))
    for contender in (stays, parks) * 3:
        contender.take_turn(range(1))
    losses = [[vitals.loss.item() for vitals in contender.stopwatch.metrics] for contender in (stays, parks)]
    assert losses[0] == losses[1]
    assert len(set(losses[0])) == 4
    assert not any(weight.untyped_storage().nbytes() for weight in parks.stopwatch.training.weights.values())


@pytest.mark.parametrize(("given", "held_gb", "asked"), [(None, 40, None), (16, 4, "16384M"), (16, 40, "51200M")])
def test_slurm_is_asked_for_the_memory_of_all_contenders(given, held_gb, asked):
    settings = Settings(launcher=Launcher(LauncherKind.slurm, mem_gb=given))
    assert sbatch.for_cells(settings, 1, held_gb)["mem"] == asked

"""Noise must not win."""

import numpy as np
import pytest
from command import report_in, run
from lab import QUICK, Lab

from sweeper import statistics
from sweeper.judge.evidence import Evidence
from sweeper.judge.study import judge
from sweeper.plan.cells import plan_study
from sweeper.plan.stages import next_stage
from sweeper.records.results import Distances, Fingerprints, Memory, Result, Speed

SWEEPS = 400


class Machine:
    """Each timing is off by 5%, on top of a speed that wanders by as much over a few dozen timings."""

    def __init__(self, seed):
        self.random, self.drift = np.random.default_rng(seed), 0.0

    def time(self, speed):
        self.drift = 0.98 * self.drift + self.random.normal(0, 0.01)
        return np.exp(self.drift + self.random.normal(0, 0.05)) / speed

    def run(self, cell, speeds, prepared):
        result = Result("ok", machine=prepared.machine)
        if cell.contenders:
            result.rounds = {key: [] for key in cell.contenders}
            while not statistics.settled(rounds := list(result.rounds.values())):
                for key in statistics.order(cell.contenders, len(rounds[0])):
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

    def simulate(*setups, sweeps=SWEEPS):
        """Each setup is a list of overrides and its true speed. Yields each sweep's winner: 0 is the baseline."""
        named = {str(index): {"use": use} for index, (use, _) in enumerate(setups)}
        lab.option("experiment", "listed", {"setups": named}, "# @package _global_\n")
        planned, settings = lab.plan("+experiment=listed", "timing.rematch_seconds=60"), lab.manifest.settings
        ids = [cell.id for cell in planned.cells if cell.competes]
        speeds = dict(zip(ids, [1, *(speed for _, speed in setups)], strict=True))
        exact = dict.fromkeys(ids, Distances([], 0, 0, [], ["w"], [1], [1], [1], [0], []))
        for seed in range(sweeps):
            machine, evidence = (
                Machine(seed),
                Evidence(plan_study(planned.request, planned.prepared, settings), {}, exact),
            )
            while cells := next_stage(evidence, settings):
                evidence.study.cells += [cell for cell in cells if cell.contenders]
                evidence.results |= {cell.id: machine.run(cell, speeds, planned.prepared) for cell in cells}
            yield ids.index(judge(evidence, settings).winner)

    return simulate


@pytest.mark.parametrize("count", [1, 6])
def test_identical_setups_beat_the_baseline_in_at_most_1_percent_of_sweeps(winners, count):
    setups = [([f"budget={100 + index}"], 1) for index in range(count)]
    assert np.mean([winner != 0 for winner in winners(*setups)]) <= 0.01


@pytest.mark.parametrize("others", [0, 3])
def test_a_true_gain_of_10_percent_wins_in_at_least_95_percent(winners, others):
    setups = [(["budget=99"], 1.1)] + [([f"budget={100 + index}"], 1) for index in range(others)]
    assert np.mean([winner == 1 for winner in winners(*setups)]) >= 0.95


def test_a_tie_goes_to_the_plainer_setup(winners):
    setups = (["budget=99", "fusion=all", "attention=eager"], 2), (["budget=99"], 2)
    assert np.mean([winner == 2 for winner in winners(*setups, sweeps=100)]) >= 0.95


def test_a_real_sweep_of_identical_setups_keeps_the_baseline(tmp_path):
    arguments = "budget=5000,5001", "baseline.budget=5002", "timing.rematch_seconds=20", "timing.seconds=1"
    done = run(*QUICK, *arguments, "hydra.sweep.dir=out", cwd=tmp_path)
    workload = report_in(tmp_path / "out")
    assert workload.winner == workload.baseline, done.stdout
    assert workload.cell(workload.baseline).retimed, done.stdout

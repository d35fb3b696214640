"""Choosing a winner, on made-up results and simulated timings. Noise must not win."""

from copy import deepcopy
from statistics import geometric_mean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lab import GLOBAL, Lab, row

from sweeper import statistics
from sweeper.judge import selection
from sweeper.judge.results import StudyResults
from sweeper.judge.selection import mfu
from sweeper.judge.study import judge
from sweeper.plan.cells import plan_study
from sweeper.plan.stages import next_stage
from sweeper.records.report import CellReport
from sweeper.records.results import Distances, Fingerprints, Memory, Result, Speed
from sweeper.report.outputs import gather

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
        lab.option("experiment", "listed", {"setups": named}, GLOBAL)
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
@pytest.mark.slow
def test_identical_setups_beat_the_baseline_in_at_most_1_percent_of_sweeps(winners, count, luck):
    setups = [([f"budget={100 + index}"], 1) for index in range(count)]
    assert np.mean([winner != 0 for winner in winners(*setups, luck=luck)]) <= 0.01


@pytest.mark.parametrize("others", [0, 3])
@pytest.mark.slow
def test_a_true_gain_of_10_percent_wins_in_at_least_95_percent(winners, others):
    setups = [(["budget=99"], 1.1)] + [([f"budget={100 + index}"], 1) for index in range(others)]
    assert np.mean([winner == 1 for winner in winners(*setups)]) >= 0.95


def test_a_tie_goes_to_the_plainer_setup(winners):
    setups = (["budget=99", "fusion=all", "attention=eager"], 2), (["budget=99"], 2)
    assert np.mean([winner == 2 for winner in winners(*setups, sweeps=100)]) >= 0.95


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
    [
        ([1.02], False),
        ([2], True),
        ([1.09, 0.95], False),
        ([1.15] * 3, True),
        ([1.04] * 3, False),
        ([1.12, 1.0, 1.0], False),
    ],
)
def test_retiming_goes_on_only_while_more_of_it_could_confirm_a_lead(close_race, gains, wins):
    lab, candidate = close_race
    evidence, settings = gather(lab.folder, deepcopy(lab.manifest.studies[0])), lab.manifest.settings
    for index, gain in enumerate(gains):
        (job,) = next_stage(evidence, settings)
        assert len(job.contenders) == (2 if index else 3)  # the other candidate has shown no lead
        evidence.study.cells.append(job)
        rounds = {key: [1 / gain if key == candidate else 1] * 4 for key in job.contenders}
        evidence.by_cell[job.id] = Result("ok", rounds=rounds)
    assert not next_stage(evidence, settings)
    workload = judge(evidence, settings)
    assert (workload.winner == candidate, workload.awaiting_rematch) == (wins, [])
    assert workload.cell(candidate).speedup == pytest.approx(geometric_mean(gains))


def test_retiming_stops_at_its_most_jobs_although_the_lead_is_still_open(close_race):
    lab, candidate = close_race
    evidence, settings = gather(lab.folder, deepcopy(lab.manifest.studies[0])), deepcopy(lab.manifest.settings)
    settings.timing.heats = 2
    for _ in range(2):
        (job,) = next_stage(evidence, settings)
        evidence.study.cells.append(job)
        rounds = {key: [0.9 if key == candidate else 1] * 4 for key in job.contenders}
        evidence.by_cell[job.id] = Result("ok", rounds=rounds)
    assert not next_stage(evidence, settings)
    assert judge(evidence, settings).winner != candidate


def test_a_wide_lead_is_timed_again_only_if_a_timing_was_unsteady_or_met_cpu_contention(lab):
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


def test_retiming_restores_the_speed_of_a_baseline_under_cpu_contention(lab):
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


LIMIT_GB, MIN_GAIN = 40, 0.03


@st.composite
def tables(draw):
    """The first cell is the baseline."""
    speeds = draw(st.lists(st.integers(900, 1500), min_size=1, max_size=8, unique=True))
    table = []
    for index, speed in enumerate(speeds):
        cell = CellReport(str(index), "", None, ["candidate" if index else "baseline"], {}, [], "ok", device="card")
        cell.verdict, cell.logic = draw(
            st.sampled_from(
                [("equivalent", "passed")] * 4
                + [
                    ("equivalent", "not_run"),
                    ("different", "passed"),
                    ("different", "failed"),
                    ("unchecked", "not_run"),
                ]
            )
        )
        cell.reason = None if cell.verdict == "equivalent" else "its check said so"
        cell.tokens_per_s, cell.peak_memory_gb = speed, draw(st.integers(1, 50))
        cell.speedup, noise = speed / speeds[0], draw(st.sampled_from([1, 1.01, 1.2]))
        cell.speedup_interval = cell.speedup / noise, cell.speedup * noise
        table.append(cell)
    return table


def choose(table, baseline, limit_gb, min_gain):
    def ratio(cell, other):
        value = cell.tokens_per_s / other.tokens_per_s
        return statistics.Ratio(value, *(cell.speedup_interval if other is baseline else (value, value)))

    return selection.choose(selection.qualify(table, baseline, limit_gb), baseline, min_gain, ratio)


def qualifies(cell):
    return (cell.verdict, cell.logic) == ("equivalent", "passed") and cell.peak_memory_gb <= LIMIT_GB


@given(tables())
def test_the_winner_is_the_fastest_that_qualifies_and_clearly_beats_a_sound_baseline(table):
    baseline = table[0]
    field = [cell for cell in table if qualifies(cell)]
    if qualifies(baseline):
        field = [baseline] + [cell for cell in field if cell.speedup_interval[0] >= 1 + MIN_GAIN]
    expected = max(field, key=lambda cell: cell.tokens_per_s, default=None)
    assert choose(table, baseline, LIMIT_GB, MIN_GAIN) is expected


@given(tables())
def test_every_other_cell_has_a_reason_and_only_an_unproven_leader_is_provisional(table):
    winner = choose(table, table[0], LIMIT_GB, MIN_GAIN)
    assert [cell for cell in table if not cell.reason] == ([winner] if winner else [])
    for cell in table:
        if cell.provisional:
            assert cell.logic == "not_run"
            assert not winner or cell.tokens_per_s > winner.tokens_per_s


@given(tables(), st.randoms())
def test_the_order_of_cells_does_not_matter(table, random):
    shuffled = random.sample(table, len(table))
    assert choose(shuffled, table[0], LIMIT_GB, MIN_GAIN) is choose(table, table[0], LIMIT_GB, MIN_GAIN)


@given(tables())
def test_a_cell_timed_on_another_device_never_wins(table):
    for cell in table[1:]:
        cell.device = "another card"
    assert choose(table, table[0], LIMIT_GB, MIN_GAIN) is (table[0] if qualifies(table[0]) else None)


def test_an_unknown_device_has_no_peak():
    assert mfu(494.5e12, "NVIDIA H100 80GB HBM3") == 0.5
    assert mfu(494.5e12, "NVIDIA H999") is None

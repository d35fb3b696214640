"""The choice of a winner, on made-up results."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweeper import statistics
from sweeper.config import DeviceKind
from sweeper.judge import selection
from sweeper.records.report import CellReport
from sweeper.records.results import Speed

LIMIT_GB, MIN_GAIN = 40, 0.03


@st.composite
def tables(draw):
    """The first row is the baseline."""
    speeds = draw(st.lists(st.integers(900, 1500), min_size=1, max_size=8, unique=True))
    table = []
    for index, speed in enumerate(speeds):
        row = CellReport(str(index), "", None, ["candidate" if index else "baseline"], {}, [], "ok", device="card")
        row.verdict, row.logic = draw(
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
        row.reason = None if row.verdict == "equivalent" else "its check said so"
        row.tokens_per_s, row.peak_memory_gb = speed, draw(st.integers(1, 50))
        row.speedup, noise = speed / speeds[0], draw(st.sampled_from([1, 1.01, 1.2]))
        row.speedup_interval = row.speedup / noise, row.speedup * noise
        table.append(row)
    return table


def choose(table, baseline, limit_gb, min_gain):
    def ratio(row, other):
        value = row.tokens_per_s / other.tokens_per_s
        return statistics.Ratio(value, *(row.speedup_interval if other is baseline else (value, value)))

    return selection.choose(selection.qualify(table, baseline, limit_gb), baseline, min_gain, ratio)


def qualifies(row):
    return (row.verdict, row.logic) == ("equivalent", "passed") and row.peak_memory_gb <= LIMIT_GB


@given(tables())
def test_the_winner_is_the_fastest_that_qualifies_and_clearly_beats_a_sound_baseline(table):
    baseline = table[0]
    field = [row for row in table if qualifies(row)]
    if qualifies(baseline):
        field = [baseline] + [row for row in field if row.speedup_interval[0] >= 1 + MIN_GAIN]
    expected = max(field, key=lambda row: row.tokens_per_s, default=None)
    assert choose(table, baseline, LIMIT_GB, MIN_GAIN) is expected


@given(tables())
def test_every_other_cell_has_a_reason_and_only_an_unproven_leader_is_provisional(table):
    winner = choose(table, table[0], LIMIT_GB, MIN_GAIN)
    assert [row for row in table if not row.reason] == ([winner] if winner else [])
    for row in table:
        if row.provisional:
            assert row.logic == "not_run"
            assert not winner or row.tokens_per_s > winner.tokens_per_s


@given(tables(), st.randoms())
def test_the_order_of_cells_does_not_matter(table, random):
    shuffled = random.sample(table, len(table))
    assert choose(shuffled, table[0], LIMIT_GB, MIN_GAIN) is choose(table, table[0], LIMIT_GB, MIN_GAIN)


@given(tables())
def test_a_cell_timed_on_another_device_never_wins(table):
    for row in table[1:]:
        row.device = "another card"
    assert choose(table, table[0], LIMIT_GB, MIN_GAIN) is (table[0] if qualifies(table[0]) else None)


@pytest.mark.parametrize(("freedom", "tabled"), [(2, 4.303), (4, 2.776), (10, 2.228), (100, 1.984), (np.inf, 1.96)])
def test_intervals_follow_students_t(freedom, tabled):
    assert np.log(statistics._ratio(0, (1, freedom)).high) == pytest.approx(tabled, rel=1e-3)


def test_the_interval_holds_the_true_speedup_as_often_as_it_says():
    generator = np.random.default_rng(0)

    def speed(factor):
        seconds = np.array([1, 2, 1.5, 1]) / factor * generator.lognormal(0, 0.05, (3, 4))
        return Speed([100] * 4, [1] * 4, seconds.tolist(), 0)

    ratios = [statistics.speedup(speed(1.3), speed(1), DeviceKind.cuda) for _ in range(1000)]
    assert 0.94 <= np.mean([ratio.low <= 1.3 <= ratio.high for ratio in ratios]) < 1

"""The sample is bounded and keeps the longest rows."""

from sweeper.data import sampling


def test_a_sample_misses_none_of_the_longest_rows(monkeypatch):
    monkeypatch.setattr(sampling, "MAX_ROWS", 10)
    found = sampling.sample((range(n % 997) for n in range(3000)), seed=0)
    assert (len(found.shuffled), found.total) == (10, 3000)
    assert max(map(len, found.shuffled + found.longest)) == 996


def test_the_longest_rows_are_held_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(sampling, "MAX_ROWS", 1)
    monkeypatch.setattr(sampling, "MAX_LONG_CHARACTERS", 2000)
    assert list(map(len, sampling.sample(map(range, range(1000)), seed=0).longest)) == [998, 999]

"""Examples are grouped into steps."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sweeper.data.steps import halved, make_steps
from sweeper.records import Example


def test_the_checked_step_holds_the_longest_example_and_short_data_cycles(jsonl, load):
    examples = load(jsonl(*({"text": "a" * n} for n in (8, 498, 18)))).shuffled
    steps = make_steps(examples, [], step_tokens=100, timed_steps=5)
    assert sorted(map(len, steps.check)) == [10, 20, 500]
    assert len(steps.timed) == 5
    assert all(steps.timed)


@given(st.lists(st.integers(2, 700), min_size=1, max_size=60))
def test_a_halved_checked_step_keeps_the_longest_example_and_exceeds_half_a_step(lengths):
    examples = [Example.all_labelled(np.arange(length)) for length in lengths]
    whole = make_steps(examples, [], step_tokens=2000, timed_steps=3)
    half = halved(whole, examples, step_tokens=2000)
    assert half.check == whole.check[: len(half.check)]
    assert sum(map(len, half.check)) > 1000
    assert len(half.check) == 3 or sum(map(len, half.check[:-1])) <= 1000
    assert len(half.timed) == 2


def test_one_timed_step_is_a_typical_one():
    lengths = [100] + [10] * 10 + [50, 30, 20] * 6
    examples = [Example.all_labelled(np.arange(length)) for length in lengths]
    (timed,) = halved(make_steps(examples, [], step_tokens=100, timed_steps=2), examples, step_tokens=100).timed
    assert list(map(len, timed)) == [50, 30, 20]

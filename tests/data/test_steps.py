"""Examples are grouped into steps."""

from sweeper.data.steps import make_steps


def test_the_checked_step_holds_the_longest_example_and_short_data_cycles(jsonl, load):
    examples = load(jsonl(*({"text": "a" * n} for n in (8, 498, 18)))).shuffled
    steps = make_steps(examples, [], step_tokens=100, timed_steps=5)
    assert sorted(map(len, steps.check)) == [10, 20, 500]
    assert len(steps.timed) == 5
    assert all(steps.timed)

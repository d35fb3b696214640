"""The search, on simulated steps whose true cost under each setup is known."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sweeper.options.budget import Budget
from sweeper.records import Choice
from sweeper.records.trainings import Trial, Tuned
from sweeper.search.search import Neighbour, Search, Step
from sweeper.step_times import step_time

PLAIN = Choice.plain()


def setup(index):
    return PLAIN.with_option("budget", Budget(1000 + index))


def simulate(costs, steps=600, seed=0, noise=0.03, leaner=(), failing=(), cost_s=5, gb_per_setup=1):
    """`costs` are each setup's seconds for a step of 2,000 tokens. Returns the search, and the setup of each step."""
    rng = random.Random(seed)
    others = [Neighbour(setup(index), 0.2, cost_s, index in leaner) for index in range(1, len(costs))]
    search = Search(Tuned([Trial(setup(0))]), lambda *_: others, min_gain=0.03)
    taken = []
    for step in range(steps):
        index = search.trial.choice.setup.budget_tokens - 1000
        tokens = round(2000 * rng.lognormvariate(0, 0.3))
        seconds = costs[index] * (0.2 + 0.8 * tokens / 2000) * rng.lognormvariate(0, noise)
        seconds += cost_s * (index not in taken)
        taken.append(index)
        search.trial.failure = "it failed" if index in failing else None
        if not search.tuned.settled:
            search.record(Step(tokens, seconds, 1 + index * gb_per_setup, met_something_new=False), steps - step - 1)
    return search, taken


@settings(max_examples=60)
@given(st.lists(st.floats(0.3, 0.6), min_size=2, max_size=5), st.integers(0, 1000))
def test_it_settles_early_on_a_setup_near_the_best(costs, seed):
    search, taken = simulate(costs, seed=seed)
    assert search.tuned.settled
    assert len(set(taken[200:])) == 1
    assert costs[taken[-1]] < 1.07 * min(costs)


def test_a_clear_loser_takes_few_steps():
    _, taken = simulate([0.3, 0.9])
    assert 1 < taken.count(1) <= 4


@pytest.mark.parametrize(("steps", "is_tried"), [(60, False), (120, True)])
def test_a_neighbour_is_tried_only_if_the_steps_that_are_left_can_pay_for_it(steps, is_tried):
    assert (1 in simulate([0.3, 0.2], steps)[1]) is is_tried


@pytest.mark.parametrize(("leaner", "winner"), [((), 0), ((1,), 1)])
def test_of_two_that_are_as_fast_the_leaner_wins(leaner, winner):
    assert simulate([0.3, 0.3], leaner=leaner, noise=0.01)[1][-1] == winner


@pytest.mark.parametrize(("gb_per_setup", "winner"), [(1, 0), (0, 1)])
def test_a_small_gain_is_taken_only_if_it_costs_no_memory(gb_per_setup, winner):
    assert simulate([0.3, 0.294], noise=0.003, gb_per_setup=gb_per_setup)[1][-1] == winner


def test_a_setup_that_fails_gets_no_second_step():
    _, taken = simulate([0.3, 0.1], failing=[1])
    assert (taken.count(1), taken[-1]) == (1, 0)


def test_steps_of_other_sizes_and_a_pause_do_not_mislead():
    tokens = [900, 1100, 1400, 1000, 1700, 1250]
    seconds = [0.1 + count / 5000 for count in tokens]
    seconds[3] += 2
    assert step_time(Trial(None, tokens=tokens, seconds=seconds), 1500).seconds == pytest.approx(0.4, rel=0.02)


@pytest.mark.parametrize(("steps", "settles"), [(2, False), (9, True)])
def test_a_comparison_ends_with_the_run(steps, settles):
    assert simulate([0.3, 0.291], steps, cost_s=0.001)[0].tuned.settled is settles


@pytest.mark.parametrize(("first_s", "is_tried"), [(0.3, True), (0.9, False)])
def test_a_script_that_has_won_a_short_run_is_challenged_again_in_a_long_one(first_s, is_tried):
    def neighbours(leader, *_):
        assert leader.choice == setup(0)
        return [Neighbour(setup(1), gain=0.4, cost_s=60), Neighbour(None, gain=0.01, cost_s=0, is_leaner=True)]

    def next_choice(steps_left):
        beaten = Trial(setup(0), tokens=[2000] * 4, seconds=[first_s] * 4)
        script = Trial(None, parent=0, tokens=[2000] * 4, seconds=[0.3] * 4)
        search = Search(Tuned([beaten, script], leader=1), neighbours, min_gain=0.03)
        search.record(Step(2000, 0.3, 1, met_something_new=False), steps_left)
        return search.trial.choice

    assert next_choice(20) is None
    assert (next_choice(10_000) == setup(1)) is is_tried


@pytest.mark.parametrize(("compilations", "wins"), [(3, True), (80, False)])
def test_a_challenger_that_keeps_compiling_is_given_up(compilations, wins):
    search = Search(Tuned([Trial(setup(0))]), lambda *_: [Neighbour(setup(1), gain=0.25, cost_s=60)], min_gain=0.03)
    compiled = 0
    for step in range(100):
        is_challenger = search.trial.choice == setup(1)
        compiles = is_challenger and compiled < compilations
        compiled += compiles
        seconds = (0.2 if is_challenger else 0.3) + 40 * compiles
        search.record(Step(2000, seconds, 1, compiles), steps_left=2000 - step)
    assert (search.leader.choice == setup(1)) is wins
    assert compiled <= 5

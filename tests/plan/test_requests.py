"""From overrides to workloads and their candidates."""

import pytest

from sweeper.errors import BadInput
from sweeper.plan.composer import composing
from sweeper.plan.presets import Presets
from sweeper.plan.requests import choose
from sweeper.records import Choice

EVERY_OPTION = [f"{group}={option}" for group in Presets().groups for option in Presets().standalone(group)]


def options(request, group):
    return [choice.options[group] for choice in request.candidates]


@pytest.mark.parametrize("override", EVERY_OPTION)
@pytest.mark.slow
def test_every_option_composes(lab, override):
    assert lab.ask(override).requests[0].candidates


@pytest.mark.slow
def test_a_move_that_is_read_without_hydra_is_what_hydra_composes():
    plain = [word for word in EVERY_OPTION if Presets().need_no_composing([word])]
    assert {"fusion=triton", "budget=8k"} <= set(plain)
    with composing() as composer:
        for word in plain:
            assert Choice.plain().with_named(word) == choose([word], composer, "a move"), word


def test_glob_range_and_numbers(lab):
    (request,) = lab.ask("precision=glob(bf*)", "budget=range(100,301,100)").requests
    assert sorted(set(options(request, "precision"))) == ["bf16", "bf16-pure"]
    assert [choice.setup.budget.tokens for choice in request.candidates] == [100, 200, 300] * 2


def test_workload_keys_make_workloads_and_setup_keys_make_cells(lab):
    requests = lab.ask("adapter=lora,full", "seed=0,1", "attention=sdpa,eager").requests
    assert [options(request, "attention") for request in requests] == [["sdpa", "eager"]] * 4


def test_a_users_option_is_swept_like_ours(lab):
    lab.option("budget", "mine", {"tokens": 77})
    assert lab.ask("budget=glob(mi*)").requests[0].candidates[0].setup.budget.tokens == 77
    lab.option("budget", "2k", {"tokens": 1})
    with pytest.raises(BadInput, match="name of a built-in option"):
        lab.ask()

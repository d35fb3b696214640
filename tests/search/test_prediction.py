"""What the search expects of the neighbours of a setup, on the facts of a QLoRA job of short steps on an H100."""

from dataclasses import replace

import pytest
from jobs import winner

from sweeper.config import DeviceKind, Machine, ModelFacts, Workload
from sweeper.options.base import Context
from sweeper.records import Choice
from sweeper.records.trainings import Trial
from sweeper.search import prediction
from sweeper.search.job import Blocks, JobFacts
from sweeper.shadow.room import Room

LLAMA_8B = ModelFacts("", layers=32, hidden=4096, vocabulary=128_256, mlp_width=14_336)
STEP_S = 0.2  # twice what its matmuls take


def qlora_job(graphs):
    groups = {"precision": {"dtype": "bf16"}, "attention": {"backend": "flash"}, "budget": {"tokens": 1536}}
    setup = winner(**groups, graphs={"kind": graphs}).setup
    return JobFacts(
        Context(setup, Workload(), LLAMA_8B, Machine(DeviceKind.cuda)),
        Room(7e9, LLAMA_8B, rebatches=True, has_fused_layers=True),
        pinned=[],
        precision=setup.precision,
        checkpoints=True,
        compiles=False,
        has_dropout=False,
        accumulation=4,
        merges=False,
        copies_bytes=0,
        busy_tokens=4096,
        suits_liger=False,
        flops_per_token=3e10,
        attention_flops=2e6,
        flops_per_s=7e14,
        script_flops_per_s=7e14,
        blocks=Blocks(are_alike=True, has_lora=True, leaves=1500),
        lengths=[210] * 8,
        step_tokens=[1680],
        padded_tokens=[1680],
    )


def neighbours(graphs):
    job = qlora_job(graphs)
    setup = job.context.setup
    leader = Trial(Choice(setup, []), left_out={"attention": "it is off"})  # so that a lesser one is offered
    found = prediction.neighbours(job, leader, STEP_S, steps_left=6000)
    changed = ((group, each) for each in found if each.choice for group in ("graphs", "budget", "attention"))
    return {group: each for group, each in changed if each.choice.setup.options[group] != setup.options[group]}


def test_a_step_that_waits_for_the_host_is_offered_graphs_and_a_larger_budget():
    found = neighbours("none")
    assert found["graphs"].gain == pytest.approx(0.47, abs=0.02)
    assert found["budget"].gain == found["graphs"].gain / 2


def test_a_replayed_step_waits_for_nothing_and_a_trial_pays_for_its_captures():
    eager, replayed = neighbours("none"), neighbours("cuda")
    assert replayed.keys() == {"attention"}
    assert replayed["attention"].cost_s > eager["attention"].cost_s + prediction.CAPTURED_STEPS * STEP_S


@pytest.mark.parametrize(("script_rate", "factor"), [(7e14, 1), (7e13, 4.24), (1.4e15, 0.82)])
def test_an_estimated_gain_counts_what_the_precision_gains_or_costs(script_rate, factor):
    """The matmuls take 72 ms of the step's 200."""
    job = qlora_job("none")
    asked = replace(job, script_flops_per_s=script_rate)
    leader = Trial(Choice(job.context.setup, []))
    without = prediction.estimated_gain(job, leader, STEP_S)
    assert prediction.estimated_gain(asked, leader, STEP_S) == pytest.approx(factor * without)
    leader.left_out = {"precision": "it has failed"}
    assert prediction.estimated_gain(asked, leader, STEP_S) == without

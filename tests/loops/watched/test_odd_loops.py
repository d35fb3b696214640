"""Neither the start-up check nor a shadow changes or ends a loop that does something unusual with its model."""

import pytest
from own_loops import OWN_LOOP, assert_trains_the_same
from tuning import run

pytestmark = pytest.mark.usefixtures("nothing_remembered")

ODD_LOOP = OWN_LOOP.with_name("odd_loop.py")
OPTIONS = "checkpointing=full", "fusion=optimizer"
BOTH = " ".join(OPTIONS)


@pytest.mark.parametrize(
    ("kind", "said"),
    [
        ("in_its_own_checkpoint", "checkpoints or offloads a whole call"),
        ("in_torch_func", "inside torch.func"),
        ("traced", "it traces a call"),
        ("not_called_in_every_step", BOTH),
        ("writes_globals", "must run as often"),
        ("writes_a_global_tensor", "writes to a weight or a global tensor"),
        ("writes_its_weights", "writes to a weight or a global tensor"),
        ("writes_its_inputs", BOTH),
        ("is_given_a_graph", BOTH),
        ("names_no_inputs", BOTH),
        ("consumes_an_iterator", "it is given a list_iterator"),
        ("knows_its_batch_size", BOTH),
        ("survives_a_failed_update", "took 14 steps"),
        ("resumes_in_another_layout", "checkpointing=full"),
        ("frees_its_tensors", BOTH),
        ("forces_reentrant_checkpoints", BOTH),
    ],
)
def test_it_trains_the_same(tmp_path, kind, said):
    assert said in assert_trains_the_same(tmp_path, kind, *OPTIONS, script=ODD_LOOP)


def test_a_loop_that_evaluates_in_every_step_settles_all_the_same(tmp_path):
    _, said = run(tmp_path, ODD_LOOP, "acts_between_its_steps", out=None, overrides=OPTIONS)
    assert f"settled on {BOTH}" in said


def test_the_next_run_tries_again_after_no_setup_could_be_applied(tmp_path):
    assert "no setup could be applied" in run(tmp_path, ODD_LOOP, "writes_its_weights", out=None, overrides=OPTIONS)[1]
    assert BOTH in run(tmp_path, ODD_LOOP, "knows_its_batch_size", out=None, overrides=OPTIONS)[1]


def test_a_fault_of_ours_between_steps_does_not_end_the_run(tmp_path):
    assert "since sweeper has failed with ZeroDivisionError" in assert_trains_the_same(tmp_path, "broken_search")

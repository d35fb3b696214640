"""`sweeper run` on scripts that own their loops."""

import os
import re

import own_loops
import pytest
import torch
from own_loops import OWN_LOOP, assert_trains_the_same, take_saved
from tuning import EXAMPLES, python, run

pytestmark = pytest.mark.usefixtures("nothing_remembered")

LOOPS = ["plain", "scaled", "closure", "ema", "two_optimizers", "gan", "evaluates", "fabric"]
ANY_MODULE = "fusion=optimizer", "checkpointing=full"
OF_TEXT = "batching=packed", "fusion=all", "checkpointing=full"
OPTIONS = {
    "gpt2_loop": ANY_MODULE,
    "accelerate_loop": OF_TEXT,
    "lightning_images": ("fusion=optimizer", "fusion.channels_last=true"),
    "diffusion_lora": ("fusion=optimizer", "fusion.lora=fused", "fusion.channels_last=true"),
    "embeddings": ("batching=packed", "fusion=optimizer"),
}


@pytest.mark.parametrize("kind", LOOPS)
def test_each_kind_of_loop_trains_the_same(tmp_path, kind):
    output = assert_trains_the_same(tmp_path, kind, *ANY_MODULE)
    assert "took 14 steps" in output
    assert ("fusion=optimizer" in output) != (kind == "closure")  # L-BFGS has no fused form
    assert ("checkpointing=full" in output) != (kind == "evaluates")  # its batch norm must run only once


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(["gan", "ema", "scaled", "pooling", "pooling_the_padding"])))
def test_so_it_does_with_setups_switched_at_random_steps(tmp_path, seed, kind):
    assert python(tmp_path, OWN_LOOP, kind)[0] == 0
    plain = torch.load(tmp_path / "update.pt")
    status, output = run(tmp_path, OWN_LOOP.with_name("switched_loop.py"), str(seed), str(OWN_LOOP), kind, out=None)
    assert status == 0, output
    assert output.count(" is under [") > 4
    assert (torch.load(tmp_path / "update.pt") - plain).norm() < 1e-4 * plain.norm()


def test_autocast_in_the_loop_is_kept(tmp_path):
    assert "checkpointing=full" in assert_trains_the_same(tmp_path, "autocast", *ANY_MODULE, within=1e-3)


def test_ranks_under_ddp_train_the_same(tmp_path):
    assert "checkpointing=full" in assert_trains_the_same(tmp_path, "ddp", *ANY_MODULE, launcher="torchrun")


@pytest.mark.slow
def test_no_rank_waits_for_one_that_has_run_out_of_data(tmp_path):
    assert "DDP's `join`" in assert_trains_the_same(tmp_path, "uneven_ranks", launcher="torchrun", within=0)


def test_a_script_that_compiles_runs_as_written(tmp_path):
    assert "as written" in assert_trains_the_same(tmp_path, "compiled", within=0)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("gradient_penalty", "it takes a double backward pass"),
        ("asks_for_gradients", "it calls torch.autograd.grad"),
        ("broken_library", "a library that sweeper needs cannot be imported"),
        ("by_hand", "it calls a model's parts by hand"),
    ],
)
def test_what_cannot_be_sped_up_runs_as_written_and_says_why(tmp_path, kind, cause):
    assert f"runs as it is written, since {cause}" in assert_trains_the_same(tmp_path, kind, within=0)
    assert run(tmp_path, OWN_LOOP, kind, out=None, strict=True)[0] == 2


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("late_curvature", OF_TEXT),
        ("late_penalty", ANY_MODULE),
        pytest.param("late_penalty", ["compile=layers"], marks=pytest.mark.slow),
    ],
)
def test_a_double_backward_pass_may_come_late(tmp_path, kind, options):
    last_line = assert_trains_the_same(tmp_path, kind, *options).splitlines()[-1]
    assert "as written, since it has begun to take a double backward pass" in last_line


def test_an_optimizer_that_has_no_fused_form_is_not_said_to_be_fused(tmp_path):
    output = assert_trains_the_same(tmp_path, "convolves", "fusion=optimizer", "checkpointing=none")
    assert "the optimizer is not torch's Adam" in output
    assert "fusion=optimizer" not in output.splitlines()[-1]


def test_a_search_does_not_claim_to_switch_off_checkpointing_that_was_never_on(tmp_path):
    assert "checkpointing=none" not in assert_trains_the_same(tmp_path, "plain", "fusion=optimizer")


def test_trainings_with_one_obstacle_end_with_one_line(tmp_path):
    output = assert_trains_the_same(tmp_path, "layer_by_layer", within=0)
    assert output.count("runs as it is written") > output.count("nothing was applied, since it never calls") == 1


def test_a_pause_after_the_first_step_is_not_taken_for_a_gain(tmp_path):
    output = run(tmp_path, OWN_LOOP, "samples_after_its_first_step", out=None, overrides=ANY_MODULE)[1]
    assert float(re.findall(r"([\d.]+)x the script", output)[-1]) < 100  # the pause would make it 300


def test_a_script_that_has_won_at_first_gets_a_setup_once_the_run_is_long_enough(tmp_path):
    output = assert_trains_the_same(tmp_path, "", script=OWN_LOOP.with_name("late_gain_loop.py"))
    first, second, last = (line for line in output.splitlines() if line.startswith("sweeper: "))
    assert "settled on the script as written" in first
    assert "settled on checkpointing=full" in second
    assert "took 120 steps" in last


def test_the_setups_memory_is_given_back_after_the_last_step(tmp_path):
    status, output = run(tmp_path, OWN_LOOP.with_name("ending_loop.py"), out=None, overrides=["precision=bf16"])
    assert status == 0, output
    *_, before, after = map(int, re.findall(r"copies: (\d+)", output))
    assert before
    assert not after
    assert "precision=bf16" in output.splitlines()[-1]


def test_a_script_without_a_step_is_told_so(tmp_path):
    status, output = run(tmp_path, OWN_LOOP, "never_steps", out=None)
    assert status == 0
    assert "did not step a torch optimizer" in output


def test_a_slow_loader_that_draws_random_numbers_keeps_them_and_its_cost_is_said(tmp_path):
    output = " ".join(assert_trains_the_same(tmp_path, "random_loader").split())
    assert "of the time for its data loader" in output
    assert "it draws random numbers" in output


def test_the_folder_of_a_run_serves_the_next(tmp_path):
    assert run(tmp_path, OWN_LOOP, "plain", out=None, overrides=[*ANY_MODULE, "hydra.sweep.dir=out"])[0] == 0
    assert "sweeper: training with" in assert_trains_the_same(tmp_path, "plain", out="out")


@pytest.mark.parametrize("example", own_loops.EXAMPLES)
def test_an_example_trains_the_same_and_saves_the_same_files(home, example):
    script = EXAMPLES / f"{example}.py"
    saved = []
    for words in ([OWN_LOOP.with_name("untrained.py"), str(script)], [script]):
        status, output = python(home, *words)
        assert status == 0, output
        saved.append(take_saved(home / "trained"))
    (_, first), (files, plain) = saved

    status, output = run(home, script, out=None, overrides=OPTIONS[example], strict=True)

    assert status == 0, output
    assert all(word in output for word in OPTIONS[example]), output
    own_files, own = take_saved(home / "trained")
    assert own_files == files
    assert {name: (each.dtype, each.stride()) for name, each in own.items()} == {
        name: (each.dtype, each.stride()) for name, each in plain.items()
    }
    assert _distance(own, plain) < 1e-3 * _distance(plain, first)


def _distance(weights, others):
    return torch.cat([(weights[name] - others[name]).flatten().float() for name in weights]).norm()


def test_one_line_of_a_notebook_does_the_same(tmp_path):
    updates = []
    for env in (os.environ, os.environ | {"AUTO": "1"}):
        status, output = python(tmp_path, OWN_LOOP, "in_a_notebook", env=env)
        assert status == 0, output
        updates.append(torch.load(tmp_path / "update.pt"))
    assert output.count("settled on checkpointing=full") == 2
    assert len(list(tmp_path.glob("outputs/*/*/winner.yaml"))) == 2
    assert (updates[1] - updates[0]).norm() < 1e-4 * updates[0].norm()

"""A trainer that generates its batches samples the same answers under a winner, and learns the same from them."""

from contextlib import contextmanager
from copy import deepcopy
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from datasets import Dataset
from grpo_jobs import FAULTS, PROMPTS, SCORING, generating_job
from jobs import adapted, bare, in_4_bits, live_shadows, logged, winner

from sweeper.models.state import State
from sweeper.options.generation.decoder import Decoder
from sweeper.workloads.applied import AppliedSetup

WINNER = winner(generation={"kind": "graphs"}, prefix={"mode": "shared"}, budget={"tokens": 512})
CLOSE = {"tolerance": 1e-3, "loss_noise": 1e-5}  # the loss is a mean of advantages, which cancel
JOBS = {
    "GRPO": generating_job(),
    "RLOO": generating_job("RLOO"),
    "every weight": generating_job(model=bare, arguments={"beta": 0}),
    "4 bits": generating_job(model=lambda: adapted(in_4_bits())),
    "its own checkpointing": generating_job(arguments={"gradient_checkpointing": True}),
    "several steps on one generation": generating_job(arguments={"num_iterations": 2, "max_steps": 4}),
    "several generations in a step": generating_job(arguments={"steps_per_generation": 1}),
    "a repetition penalty": generating_job(arguments={"repetition_penalty": 1.5, "top_k": 20}),
}


@contextmanager
def decoded():
    """Yields the decoder of each generation."""
    decoders, own = [], Decoder.prefill

    def prefill(decoder, *args):
        decoders.append(decoder)
        return own(decoder, *args)

    with patch.object(Decoder, "prefill", prefill):
        yield decoders


def assert_same_rollouts(ours, stock):
    for metric in ("reward", "completions/mean_length"):
        assert logged(ours, metric) == pytest.approx(logged(stock, metric), rel=1e-5)


# transformers 4 loads a 4-bit model's other weights in fp16.
@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.newest] * (name == "4 bits")) for name in JOBS])
def test_the_answers_and_the_update_are_the_same(name, tmp_path, capsys):
    with decoded() as decoders:
        ours, stock = JOBS[name].compare(tmp_path, WINNER, **CLOSE)
    assert_same_rollouts(ours, stock)
    assert not ours.applied.left_out.keys() & {"generation", "batching", "prefix"}, ours.applied.left_out
    generations = capsys.readouterr().out.count(SCORING) / 2
    assert sum(decoder is decoders[-1] for decoder in decoders) >= generations - 1 >= 1


@pytest.mark.newest
def test_a_steps_prompts_are_computed_once_and_its_batches_together(tmp_path):
    with live_shadows() as built:
        ours = generating_job().run(tmp_path, WINNER)
    sharing = built[-1].applied.sharing
    assert sharing.computed < 0.6 * sharing.tokens
    assert "budget" not in ours.applied.left_out


def test_the_trainers_own_checkpointing_does_not_outdate_the_graphs(tmp_path):
    states, own = [], Decoder.step

    def step(decoder, tokens):
        states.append(next((state for state in states if state.holds()), None) or State(decoder.module))
        return own(decoder, tokens)

    job = generating_job(arguments={"gradient_checkpointing": True, "max_steps": 5})
    with patch.object(Decoder, "step", step):
        job.run(tmp_path, WINNER)
    assert len(set(states[len(states) // 2 :])) == 1


def test_a_pass_that_is_run_again_calls_no_reward_function(tmp_path, capsys):
    failures, own = [torch.OutOfMemoryError("CUDA out of memory")], AppliedSetup.batch_of

    def batch_of(applied, tokens):
        if failures and torch.is_grad_enabled() and not applied.is_twin and trainers[-1].state.global_step:
            raise failures.pop()
        return own(applied, tokens)

    trainers, job = [], generating_job()
    job.then = trainers.append
    with patch.object(AppliedSetup, "batch_of", batch_of):
        assert_same_rollouts(*job.compare(tmp_path, WINNER, **CLOSE))
    assert not failures
    assert capsys.readouterr().out.count(SCORING) == 2 * 3


def test_a_generation_that_fails_is_run_again_by_the_model(tmp_path):
    own = Decoder.step

    def step(decoder, tokens):
        if decoder.generations > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return own(decoder, tokens)

    with patch.object(Decoder, "step", step):
        ours, stock = generating_job().compare(tmp_path, WINNER, **CLOSE)
    assert_same_rollouts(ours, stock)
    assert "out of memory" in ours.applied.left_out["generation"]


def test_what_it_cannot_honour_goes_to_the_models_own_generate(tmp_path):
    job = generating_job(arguments={"generation_kwargs": {"num_beams": 2}})
    ours, stock = job.compare(tmp_path, WINNER, **CLOSE)
    assert_same_rollouts(ours, stock)
    assert "it asks for beam sample" in ours.applied.left_out["generation"]


@pytest.mark.parametrize("fault", sorted(FAULTS.keys() - {"stale weights"}))
def test_the_start_up_check_leaves_a_faulty_generation_out(fault, tmp_path):
    with FAULTS[fault]():
        ours, stock = generating_job(arguments={"max_steps": 1}).compare(tmp_path, WINNER, **CLOSE)
    assert_same_rollouts(ours, stock)
    assert "is off by" in ours.applied.left_out["generation"]
    assert "batching" not in ours.applied.left_out


def test_a_trainer_with_its_own_step_runs_as_written(tmp_path):
    job = generating_job()

    class Doubling(job.trainer):
        def training_step(self, *args):
            return 2 * super().training_step(*args)

    job.trainer = Doubling
    ours, _ = job.compare(tmp_path, WINNER)
    assert "generates, and has a `training_step` of its own" in ours.applied.left_out["batching"]


def with_an_engine(trainer):
    """A stand-in for vLLM, with its own copy of the weights."""
    copies = []

    def generate(prompts, **_):
        rows = [torch.tensor([ids]) for ids in prompts]
        answers = [copies[-1].generate(input_ids=ids, do_sample=True, max_new_tokens=4)[0, -4:] for ids in rows]
        return prompts, [each.tolist() for each in answers], [[[-5.0]] * 4] * len(rows), None, None

    engine = SimpleNamespace(sync_weights=lambda: copies.append(deepcopy(trainer.model)), generate=generate)
    vars(trainer).update(use_vllm=True, vllm_generation=engine, _last_loaded_step=-1)


@pytest.mark.newest
def test_a_script_that_generates_with_vllm_keeps_it(tmp_path):
    job = generating_job(then=with_an_engine, arguments={"vllm_importance_sampling_mode": "token_truncate"})
    with decoded() as decoders:
        ours, stock = job.compare(tmp_path, WINNER, **CLOSE)
    assert_same_rollouts(ours, stock)
    assert not decoders
    assert ours.applied.left_out.keys() & {"generation", "batching", "prefix"} == {"generation"}


def test_evaluating_and_resuming_give_the_same_training(tmp_path):
    arguments = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 3, "max_steps": 4}
    arguments |= {"save_strategy": "steps", "save_steps": 2}
    job = generating_job(keywords=lambda: {"eval_dataset": Dataset.from_list(PROMPTS[:2])}, arguments=arguments)
    job.run(tmp_path)
    stock, ours = (job.run(tmp_path, each, resume=tmp_path / "checkpoint-2") for each in (None, WINNER))
    assert_same_rollouts(ours, stock)
    assert logged(ours, "eval_reward") == logged(stock, "eval_reward") != []
    assert (ours.update - stock.update).norm() < 1e-3 * stock.update.norm()

"""A trainer's own batches, computed together."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import vision
from jobs import Job, adapted, bare, batch_shapes, logged, padded, winner
from transformers import Trainer, TrainerCallback
from trl_jobs import OWN_STEPS

from sweeper.batching import merging
from sweeper.batching.layout import Layout
from sweeper.kernels.host_values import is_known
from sweeper.models.state import State
from sweeper.shadow.mirror import Mirror

ROOMY = winner(budget={"tokens": 2000})
THREE = {"gradient_accumulation_steps": 3, "per_device_train_batch_size": 2}
SMOOTHED = Job(arguments={"label_smoothing_factor": 0.1} | THREE)  # so the trainer keeps its step


def passes_of_a_step(job, folder, setup):
    """Of the base model, in a step after the first."""
    counts = []
    for steps in (1, 2):
        with batch_shapes() as shapes:
            job.run(folder, setup, max_steps=steps)
        counts.append(len(shapes))
    return counts[1] - counts[0]


@pytest.mark.parametrize(("budget", "passes"), [(2000, 1), (40, 3)])
def test_a_step_takes_as_few_passes_as_the_budget_allows(budget, passes, tmp_path):
    setup = winner(budget={"tokens": budget})
    ours, _ = SMOOTHED.compare(tmp_path, setup)
    assert "budget" not in ours.applied.left_out
    assert passes_of_a_step(SMOOTHED, tmp_path, setup) == passes


def test_batches_of_one_example_are_merged_too(tmp_path):
    job = Job(arguments=SMOOTHED.arguments | {"per_device_train_batch_size": 1})
    job.compare(tmp_path, ROOMY)
    assert passes_of_a_step(job, tmp_path, ROOMY) == 1


@pytest.mark.newest
@pytest.mark.parametrize("rows", [1, 2])
def test_so_are_batches_whose_logits_and_labels_are_cut_as_ms_swift_cuts_them(rows, tmp_path):
    def cut(examples):
        batch = dict(padded(examples))
        labels = batch["labels"]
        labels[:, :3] = -100
        if rows > 1:
            return batch | {"labels": labels[:, 2:], "logits_to_keep": labels.shape[1] - 2}
        kept = torch.arange(labels.shape[1]) >= 2
        return batch | {"labels": labels[:, kept], "logits_to_keep": kept}

    ours, _ = Job(collator=cut, arguments=THREE | {"per_device_train_batch_size": rows}).compare(tmp_path, ROOMY)
    assert not ours.applied.left_out


@pytest.mark.newest
def test_dpo_with_checkpointing_has_two_states_and_two_passes(tmp_path):
    job = OWN_STEPS["DPO"]
    with patch.object(merging, "State", wraps=State) as states:
        job.run(tmp_path, ROOMY, max_steps=1, gradient_checkpointing=True)
        after_one = states.call_count
        ours = job.run(tmp_path, ROOMY, gradient_checkpointing=True)
    assert states.call_count == 2 * after_one
    stock = job.run(tmp_path, gradient_checkpointing=True)
    assert (ours.update - stock.update).norm() < 1e-4 * stock.update.norm()
    assert logged(ours, "logps/chosen") == pytest.approx(logged(stock, "logps/chosen"), rel=1e-5)
    assert passes_of_a_step(job, tmp_path, ROOMY) == 2


FIVE = Job(arguments=SMOOTHED.arguments | {"gradient_accumulation_steps": 5, "per_device_train_batch_size": 1})


def calls_in_the_fourth_step(owner, name, folder):
    """The arguments of each call of this method in that step of `FIVE`."""
    own = getattr(owner, name)
    with patch.object(owner, name, autospec=True, side_effect=own) as method:
        FIVE.run(folder, ROOMY, max_steps=3)
        in_three_steps = method.call_count
        FIVE.run(folder, ROOMY, max_steps=4)
    return [call.args for call in method.call_args_list[2 * in_three_steps :]]


def test_the_model_is_compared_with_its_shadow_for_the_plan_and_for_each_batch(tmp_path):
    assert len(calls_in_the_fourth_step(Mirror, "pull", tmp_path)) == 1 + 5


def test_masks_are_read_from_the_host(tmp_path):
    masks = [mask for _, mask, _ in calls_in_the_fourth_step(Layout, "read", tmp_path)]
    assert masks
    assert all(map(is_known, masks))


@contextmanager
def changed_by_a_library(change):
    """Yields `FIVE` with a library's callback. In step four, `change` gets the model and the next batch's index."""

    class Changing(TrainerCallback):
        batches = 0

        def on_substep_end(self, args, state, control, model, **_):
            if state.global_step == 3:
                self.batches += 1
                change(model.get_base_model(), self.batches)

    with patch("sweeper.loops.trainer.stock.users_code", lambda _: iter(())):
        yield replace(FIVE, arguments=FIVE.arguments | {"max_steps": 4}, keywords=lambda _: {"callbacks": [Changing()]})


@pytest.mark.parametrize("changed_batches", [[1], [2, 3]], ids=str)
def test_a_change_for_the_middle_batches_alone_trains_the_same(changed_batches, tmp_path):
    def change(model, index):
        model.model.layers[0].mlp.up_proj.set_scale("default", 3 if index in changed_batches else 1)

    with changed_by_a_library(change) as job:
        job.compare(tmp_path, ROOMY)


LASTING = {
    "of the head": lambda model: setattr(model.lm_head, "temperature", 2),
    "of an attribute": lambda model: model.model.layers[0].mlp.up_proj.set_scale("default", 3),
    "of a module": lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
}


@pytest.mark.parametrize("after_batches", [1, 4])
@pytest.mark.parametrize("lasting", LASTING)
def test_after_a_lasting_change_the_earlier_batches_keep_the_gradient_of_their_own_model(
    lasting, after_batches, tmp_path
):
    def change(model, index):
        if index == after_batches:
            LASTING[lasting](model)

    with changed_by_a_library(change) as job:
        ours, _ = job.compare(tmp_path, winner(budget={"tokens": 2000}, checkpointing={"mode": "full"}))
    assert not any("run again" in text for text in ours.warned)


def test_batches_are_run_again_if_the_last_does_not_call_the_model(tmp_path):
    class Skipping(Trainer):
        def compute_loss(self, model, inputs, **keywords):
            seen = vars(self).setdefault("seen", [])
            seen.append(inputs["input_ids"].tolist())
            if seen[-1] in seen[5:6]:  # the second step's last batch
                return torch.zeros((), requires_grad=True)
            return super().compute_loss(model, inputs, **keywords)

    with patch("sweeper.loops.trainer.stock.users_code", lambda _: iter(())):
        ours, _ = replace(SMOOTHED, trainer=Skipping).compare(tmp_path, ROOMY)
    assert any("run again alone" in text for text in ours.warned)


def test_a_step_of_the_users_own_sees_each_gradient_in_time(tmp_path):
    class Clipping(Trainer):
        def training_step(self, *args, **kwargs):
            loss = super().training_step(*args, **kwargs)
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.01)
            return loss

    ours, _ = Job(trainer=Clipping).compare(tmp_path, ROOMY)
    assert "budget" in ours.applied.left_out


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_after_running_out_of_memory_no_batchs_gradient_is_lost(where, tmp_path):
    owner, name = (merging._Pass, "outputs_of") if where == "forward" else (merging._WithEarlierGradients, "backward")
    own, failures = getattr(owner, name), []

    def failing(first, *args):
        is_real = len(getattr(first, "merged_pass", first).slicers) == 3
        if is_real and not failures and (where == "backward" or args[0] == 1):
            failures.append(True)
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return own(first, *args)

    with patch.object(owner, name, failing):
        ours, _ = SMOOTHED.compare(tmp_path, ROOMY)
    assert failures
    assert any("run again" in text for text in ours.warned)


def test_a_fault_in_merging_leaves_only_that_out(tmp_path):
    with patch.object(merging._Pass, "_keep", lambda *_: None):
        ours, _ = SMOOTHED.compare(tmp_path, ROOMY)
    assert "is off by" in ours.applied.left_out["budget"]
    assert "batching" not in ours.applied.left_out


@pytest.mark.newest
def test_the_router_logits_of_each_batch_are_its_own(tmp_path):
    shape = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "output_router_logits": True}
    job = Job(lambda: adapted(bare("qwen3_moe", **shape), target_modules=["q_proj"]), arguments=SMOOTHED.arguments)
    assert "budget" not in job.compare(tmp_path, ROOMY)[0].applied.left_out


@pytest.mark.newest
@pytest.mark.parametrize(
    ("model_type", "targets"), [("qwen3_vl", ["q_proj", "up_proj"]), ("qwen3_vl", ["qkv"]), ("qwen2_5_vl", ["q_proj"])]
)
def test_a_vision_language_model_leaves_nothing_out(model_type, targets, tmp_path):
    job = vision.job(model_type, targets, gradient_checkpointing=True)
    ours, _ = job.compare(tmp_path, replace(ROOMY, left_out={"budget": "as in a winner of `tune`"}))
    assert ours.applied.left_out == {}
    assert any("take all images in one call" in proof for proof in ours.applied.proofs)

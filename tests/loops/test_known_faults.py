"""Ordinary scripts that a winner once trained or evaluated wrongly."""

import pytest
import torch
from jobs import Job, adapted, bare, padded, token_rows, winner
from transformers import AutoModelForCausalLM, TrainerCallback


@pytest.mark.newest
def test_dropout_is_on_in_a_loaded_model(tmp_path):
    bare(attention_dropout=0.3).save_pretrained(tmp_path / "model")
    job = Job(lambda: adapted(AutoModelForCausalLM.from_pretrained(tmp_path / "model")))
    job.arguments["train_sampling_strategy"] = "sequential"
    first, second = (job.run(tmp_path, winner(), strict=True, seed=seed).update for seed in (1, 2))
    assert (first - second).norm() > 0.1 * first.norm()


def test_evaluation_computes_the_padding(tmp_path):
    ours, stock = Job().compare(tmp_path)
    found, expected = (trainer.predict(token_rows(8)).predictions for trainer in (ours, stock))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    batch = padded(token_rows(4)) | {"use_cache": False}
    torch.testing.assert_close(ours.model(**batch).logits, stock.model(**batch).logits, rtol=1e-3, atol=1e-4)


def test_an_optimizer_that_steps_in_the_backward_pass_steps_as_often(tmp_path):
    def step_in_backward(trainer):
        trainer.updates = []
        for weight in trainer.model.parameters():
            if weight.requires_grad:
                weight.register_post_accumulate_grad_hook(update := in_place_sgd(trainer.updates))
                update.__module__ = "transformers.trainer_optimizer"  # as for GaLore's layer-wise optimizers

    def in_place_sgd(updates):
        def update(weight):
            weight.data.sub_(0.1 * weight.grad)
            weight.grad = None
            updates.append(1)

        return update

    job = Job(then=step_in_backward, arguments={"gradient_accumulation_steps": 1, "per_device_train_batch_size": 8})
    ours, stock = job.compare(tmp_path)
    assert len(ours.updates) == len(stock.updates)


def test_a_model_that_the_trainer_moves_and_casts_for_evaluation_trains_the_same(tmp_path):
    job = Job(arguments={"bf16_full_eval": True}, keywords=lambda _: {"eval_dataset": token_rows(4)})
    job.then = lambda trainer: trainer.evaluate()
    ours, stock = job.compare(tmp_path, winner(precision={"dtype": "bf16"}), tolerance=0.25)
    assert ours.applied.left_out == {}
    assert [each.dtype for each in ours.model.parameters()] == [each.dtype for each in stock.model.parameters()]


def test_a_checkpoint_holds_the_scripts_own_arguments(tmp_path):
    saved = []
    for setup in (None, winner(precision={"dtype": "bf16"})):
        Job().run(tmp_path, setup, save_strategy="steps", save_steps=2, optim="adamw_torch")
        saved.append(torch.load(tmp_path / "checkpoint-2/training_args.bin", weights_only=False).to_dict())
    assert saved[1] | {"logging_dir": None} == saved[0] | {"logging_dir": None}  # which the clock may name


def test_weights_that_start_to_train_later_train_in_fp32(tmp_path):
    class Unfreezing(TrainerCallback):
        def on_step_end(self, args, state, control, model, optimizer, **_):
            if state.global_step == 1:
                optimizer.param_groups[0]["params"].append(model.get_base_model().model.norm.weight.requires_grad_())

    job = Job(keywords=lambda _: {"callbacks": [Unfreezing()]})
    ours = job.run(tmp_path, winner(precision={"dtype": "bf16"}), optim="adamw_torch", learning_rate=1e-5)
    assert (ours.model.get_base_model().model.norm.weight != 1).all()  # bf16 would round each update away


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "settings",
    [{"trainable_token_indices": list(range(10, 60))}, {"target_modules": ["embed_tokens", "q_proj"]}],
    ids=["trainable tokens", "LoRA"],
)
def test_adapted_embeddings_train(settings, tied, tmp_path):
    ours, _ = Job(lambda: adapted(bare(tie_word_embeddings=tied), **settings)).compare(tmp_path)
    assert ours.applied.left_out == {}

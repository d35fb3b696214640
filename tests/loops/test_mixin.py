"""The winner in the user's own Trainer: each first gradient must match a plain loop's."""

import pytest
from jobs import Job, padded, winner
from trainers import CLASSES, assert_is_the_reference, first_gradient, make
from transformers import Trainer, TrainerCallback, TrainingArguments

import sweeper


@pytest.mark.parametrize(
    ("target", "more"), [("trainer", {}), ("trl", {}), ("trl", {"padding_free": True, "max_length": None})]
)
def test_the_real_trainer_with_the_mixin(tuned, target, more, tmp_path):
    (folder, examples), (kind, arguments) = tuned, CLASSES[target]
    batches = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
    trainer = make(sweeper.with_winner(kind, folder), arguments, examples, tmp_path, **batches, **more)
    assert_is_the_reference(first_gradient(trainer), examples)
    assert trainer.applied.left_out == {}


@pytest.mark.parametrize("target", CLASSES)
def test_logging_evaluation_checkpoints_and_resuming_match_the_stock_trainer(tuned, target, tmp_path):
    (folder, examples), (kind, arguments) = tuned, CLASSES[target]
    settings = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "eval_strategy": "steps", "eval_steps": 2}
    settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 1e-2}

    def history(kind, name, resume=None):
        trainer = make(kind, arguments, examples, tmp_path / name, **settings)
        trainer.train(resume_from_checkpoint=resume)
        return [entry[key] for entry in trainer.state.log_history for key in ("loss", "eval_loss") if key in entry]

    stock, mixed = history(kind, "stock"), sweeper.with_winner(kind, folder)
    assert len(stock) == 6
    assert history(mixed, "mixed") == pytest.approx(stock, abs=1e-3)
    assert history(mixed, "resumed", str(tmp_path / "mixed/checkpoint-2")) == pytest.approx(stock, abs=1e-3)


def test_a_step_that_was_stopped_halfway_leaves_nothing_for_the_next(tuned, tmp_path):
    class StopHalfway(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            control.should_training_stop = True  # which is looked at after the first micro-batch

    batches = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
    trainer = make(sweeper.with_winner(Trainer, tuned[0]), TrainingArguments, tuned[1], tmp_path, **batches)
    trainer.add_callback(StopHalfway)
    trainer.train()
    assert (trainer.state.global_step, trainer.applied.left_out.get("budget")) == (0, None)
    trainer.remove_callback(StopHalfway)
    assert_is_the_reference(first_gradient(trainer), tuned[1])


def test_the_batches_of_a_rebatched_step_stay_on_the_host(tmp_path):
    devices = []

    def record_device(rows):
        devices.append(trainer.callback_handler.train_dataloader.device)  # to which the loader sends the batch
        return padded(rows)

    trainer = Job(collator=record_device).build(tmp_path, winner())
    trainer.train()
    assert devices[0] is not None
    assert devices[-1] is None


@pytest.mark.parametrize(("optimizer", "is_fused"), [("adamw_torch", True), ("adafactor", False)])
def test_the_fused_optimizer_is_named_as_left_out_if_the_trainers_has_no_such_form(optimizer, is_fused, tmp_path):
    ours = Job().run(tmp_path, winner(fusion={"loss": False, "lora": "peft"}), optim=optimizer)
    assert bool(ours.optimizer.param_groups[0].get("fused")) == is_fused
    assert ("fusion" not in ours.applied.left_out) == is_fused

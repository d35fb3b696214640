"""The winner in the user's own Trainer: each first gradient must match a plain loop's."""

import subprocess
import sys

import pytest
import torch
from command import environment
from trainers import CLASSES, assert_is_the_reference, first_gradient, make
from transformers import Trainer, TrainerCallback, TrainingArguments

import sweeper
from sweeper.errors import BadInput


@pytest.mark.parametrize(
    ("target", "more"), [("trainer", {}), ("trl", {}), ("trl", {"padding_free": True, "max_length": None})]
)
def test_the_real_trainer_with_the_mixin(tuned, target, more, tmp_path):
    (folder, examples), (kind, arguments) = tuned, CLASSES[target]
    batches = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
    trainer = make(sweeper.with_winner(kind, folder), arguments, examples, tmp_path, **batches, **more)
    shapes = []
    trainer.model.get_input_embeddings().register_forward_hook(lambda _, args, out: shapes.append(args[0].shape))
    assert_is_the_reference(first_gradient(trainer), examples)
    assert {shape[0] for shape in shapes} == {1}
    assert sum(shape[1] for shape in shapes) == sum(map(len, examples))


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
        def on_substep_end(self, args, state, control, **_):
            control.should_training_stop = True

    batches = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
    trainer = make(sweeper.with_winner(Trainer, tuned[0]), TrainingArguments, tuned[1], tmp_path, **batches)
    trainer.add_callback(StopHalfway)
    trainer.train()
    trainer.remove_callback(StopHalfway)
    assert_is_the_reference(first_gradient(trainer), tuned[1])


def test_the_mixin_keeps_batches_on_the_host(tuned, tmp_path, monkeypatch):
    def place(kind):
        trainer = make(kind, TrainingArguments, tuned[1], tmp_path)
        with monkeypatch.context() as patch:
            patch.setattr(type(trainer.accelerator), "device", torch.device("meta"))  # stands for a GPU
            (batch,), _ = trainer.get_batch_samples(iter(trainer.get_train_dataloader()), 1, "meta")
        return batch["input_ids"].device.type

    assert (place(Trainer), place(sweeper.with_winner(Trainer, tuned[0]))) == ("meta", "cpu")


def test_the_mixin_refuses_a_loss_that_it_would_drop(tuned, tmp_path):
    with pytest.raises(BadInput, match="label smoothing"):
        make(sweeper.with_winner(Trainer, tuned[0]), TrainingArguments, tuned[1], tmp_path, label_smoothing_factor=0.1)


def test_the_mixin_on_two_processes(tuned, tmp_path):
    torch.save(tuned, tmp_path / "swept.pt")
    (tmp_path / "train.py").write_text(
        "import sweeper, torch\n"
        "from trainers import *\n"
        "folder, examples = torch.load('swept.pt', weights_only=False)\n"
        "kind = sweeper.with_winner(Trainer, folder)\n"
        "trainer = make(kind, TrainingArguments, examples, 'out', per_device_train_batch_size=3, ddp_backend='gloo')\n"
        "assert trainer.accelerator.num_processes == 2\n"
        "assert_is_the_reference(first_gradient(trainer), examples)\n"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", "train.py"]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr

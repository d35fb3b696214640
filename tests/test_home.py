"""The winner in the user's own training: each first gradient is held to a plain loop's."""

import subprocess
import sys

import pytest
import torch
import yaml
from command import environment
from datasets import Dataset
from lab import SHAPES, Lab, row, rows
from peft import LoraConfig, get_peft_model
from test_reference import plain_step
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from trl import SFTConfig, SFTTrainer

import sweeper
from sweeper.cli import main
from sweeper.errors import BadInput
from sweeper.models.byte_tokenizer import byte_tokenizer

pytestmark = pytest.mark.xdist_group("home")
TUNED = "batching=packed", "fusion=all", "checkpointing=partial", "budget=250"
TRAINERS = {"trainer": (Trainer, TrainingArguments), "trl": (SFTTrainer, SFTConfig)}


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """A folder whose winner is the tuned setup, and six examples."""
    lab = Lab(tmp_path_factory.mktemp("home"))
    workload = lab.sweep(*TUNED, *(f"baseline.{word}" for word in TUNED))
    steps = lab.folder.read_steps(workload.id)
    return lab.folder.path, steps.check[:3] + steps.later[:3]


def new_model():
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES["llama"]))
    adapter = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    return get_peft_model(base, adapter)


def as_rows(examples):
    return [
        {"input_ids": e.ids.tolist(), "labels": (e.ids * e.labelled - 100 * ~e.labelled).tolist()} for e in examples
    ]


def gradient(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])


def assert_is_the_reference(found, examples):
    plain_step(model := new_model(), examples)
    assert (found - gradient(model)).norm() < 1e-5 * gradient(model).norm()


class FirstGradient(TrainerCallback):
    value = None

    def on_pre_optimizer_step(self, *_, model, **__):
        self.value = gradient(model) if self.value is None else self.value


def make(kind, arguments_kind, examples, folder, **arguments):
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    usual = {"use_cpu": True, "bf16": False, "max_grad_norm": 0, "max_steps": 1, "report_to": "none"}
    data = Dataset.from_list(as_rows(examples))
    collator = {} if issubclass(kind, SFTTrainer) else {"data_collator": DataCollatorForSeq2Seq(tokenizer)}
    args = arguments_kind(str(folder), disable_tqdm=True, **usual | arguments)
    return kind(new_model(), args, train_dataset=data, eval_dataset=data, processing_class=tokenizer, **collator)


def first_gradient(trainer):
    trainer.add_callback(seen := FirstGradient())
    trainer.train()
    return seen.value


def test_a_plain_loop(swept):
    folder, examples = swept
    applied = sweeper.apply(model := new_model(), sweeper.load_winner(folder / "winner.yaml"))
    batches = applied.split(as_rows(examples))
    for batch in batches:
        applied.loss(batch).backward()
    assert 1 < len(batches) < 6
    assert_is_the_reference(gradient(model), examples)
    with pytest.raises(BadInput, match="unshifted"):
        applied.split([{"input_ids": [1, 2, 3], "labels": [2, 3, -100]}])


@pytest.mark.parametrize("target", TRAINERS)
def test_the_real_trainer_from_the_export(swept, target, tmp_path, capsys):
    folder, examples = swept
    assert main(["export", str(folder), "--to", target]) == 0
    settings = yaml.safe_load(capsys.readouterr().out)
    settings["gradient_accumulation_steps"] = 6  # so that the first step holds all six
    assert_is_the_reference(first_gradient(make(*TRAINERS[target], examples, tmp_path, **settings)), examples)


@pytest.mark.parametrize(
    ("target", "more"), [("trainer", {}), ("trl", {}), ("trl", {"padding_free": True, "max_length": None})]
)
def test_the_real_trainer_with_the_mixin(swept, target, more, tmp_path):
    (folder, examples), (kind, arguments) = swept, TRAINERS[target]
    batches = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
    trainer = make(sweeper.with_winner(kind, folder), arguments, examples, tmp_path, **batches, **more)
    shapes = []
    trainer.model.get_input_embeddings().register_forward_hook(lambda _, args, out: shapes.append(args[0].shape))
    assert_is_the_reference(first_gradient(trainer), examples)
    assert {shape[0] for shape in shapes} == {1}
    assert sum(shape[1] for shape in shapes) == sum(map(len, examples))


@pytest.mark.parametrize("target", TRAINERS)
def test_logging_evaluation_checkpoints_and_resuming_are_as_without_it(swept, target, tmp_path):
    (folder, examples), (kind, arguments) = swept, TRAINERS[target]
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


def test_a_step_that_was_stopped_halfway_leaves_nothing_for_the_next(swept, tmp_path):
    class StopHalfway(TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            control.should_training_stop = True

    batches = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
    trainer = make(sweeper.with_winner(Trainer, swept[0]), TrainingArguments, swept[1], tmp_path, **batches)
    trainer.add_callback(StopHalfway)
    trainer.train()
    trainer.remove_callback(StopHalfway)
    assert_is_the_reference(first_gradient(trainer), swept[1])


def test_the_mixin_keeps_batches_on_the_host(swept, tmp_path, monkeypatch):
    def place(kind):
        trainer = make(kind, TrainingArguments, swept[1], tmp_path)
        with monkeypatch.context() as patch:
            patch.setattr(type(trainer.accelerator), "device", torch.device("meta"))  # stands for a GPU
            (batch,), _ = trainer.get_batch_samples(iter(trainer.get_train_dataloader()), 1, "meta")
        return batch["input_ids"].device.type

    assert (place(Trainer), place(sweeper.with_winner(Trainer, swept[0]))) == ("meta", "cpu")


def test_the_mixin_refuses_a_loss_that_it_would_drop(swept, tmp_path):
    with pytest.raises(BadInput, match="label smoothing"):
        make(sweeper.with_winner(Trainer, swept[0]), TrainingArguments, swept[1], tmp_path, label_smoothing_factor=0.1)


def test_the_mixin_on_two_processes(swept, tmp_path):
    torch.save(swept, tmp_path / "swept.pt")
    (tmp_path / "train.py").write_text(
        "from test_home import *\n"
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


def test_stock_trainers_are_cells_that_go_through_the_same_checks(lab):
    workload = lab.sweep("trainer=stock,sft", "precision=fp32,bf16", "batching.size=2")
    found = [(cell.verdict, cell.logic, cell.options["batching"]) for cell in rows(workload)]
    assert found == [("equivalent", "passed", "fixed")] * 4, [cell.reason for cell in rows(workload)]
    proofs = row(workload, "trainer=sft", "precision=bf16").proofs
    assert "trainer: SFTTrainer ran each micro-batch, with checkpointing" in proofs
    assert "has no compiled layers" in row(lab.sweep("trainer=stock", "compile=layers")).reason

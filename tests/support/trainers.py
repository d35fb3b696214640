"""A user's own model and Hugging Face trainers, whose first gradient is compared with a plain loop's."""

import torch
from datasets import Dataset
from lab import SHAPES
from peft import LoraConfig, get_peft_model
from plain_loop import plain_step
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from trl import SFTConfig, SFTTrainer

from sweeper.models.byte_tokenizer import byte_tokenizer

CLASSES = {"trainer": (Trainer, TrainingArguments), "trl": (SFTTrainer, SFTConfig)}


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

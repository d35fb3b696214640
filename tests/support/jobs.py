"""Users' training jobs, each of which can be run with a winner and without one."""

import atexit
import gc
import os
import re
import tempfile
import warnings
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import msgspec
import numpy as np
import torch
import transformers
from accelerate import DistributedType
from accelerate.state import AcceleratorState
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, DataCollatorForSeq2Seq, Trainer, TrainingArguments

import sweeper
from sweeper.kernels.shards import Shard
from sweeper.models.byte_tokenizer import byte_tokenizer
from sweeper.models.quantized import is_packed
from sweeper.shadow.live import Live
from sweeper.workloads.applied import AppliedSetup
from sweeper.workloads.causal_lm import CausalLM

atexit.register(gc.unfreeze)  # or Triton reports what `Job.build` froze as leaked

RELEASED = sweeper.load_winner(Path(__file__).parents[1] / "released/folder")  # fp32, packed, fused and checkpointed
SHAPE = {"vocab_size": 260, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1, "pad_token_id": 257}
ARGUMENTS = {"max_steps": 3, "per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "max_grad_norm": 0}
ARGUMENTS |= {"optim": "sgd", "learning_rate": 0.1, "use_cpu": True, "bf16": False, "gradient_checkpointing": False}
ARGUMENTS |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "logging_steps": 1}


def winner(**groups):
    """The winner of a sweep of the default job, with these fields of its option groups changed."""
    setup, workload = RELEASED.setup, RELEASED.workload
    for group, fields in ({"budget": {"tokens": 128}} | groups).items():
        setup = setup.with_option(group, msgspec.convert(vars(old := setup.options[group]) | fields, type(old)))
    swept = {"model": replace(workload.model, shape=SHAPE), "adapter": replace(workload.adapter, rank=4)}
    return replace(RELEASED, setup=setup, workload=replace(workload, **swept))


def installed(model, winner):
    """The winner's options on the model itself, as a cell has them."""
    setup, inner = winner.setup, model.get_base_model()
    return AppliedSetup(CausalLM(), inner, setup, inner.device, setup.options)


@contextmanager
def live_shadows():
    """Yields the list of the shadows that are built in this block."""
    built, own_init = [], Live.__init__

    def init(live, *args):
        own_init(live, *args)
        built.append(live)

    with patch.object(Live, "__init__", init):
        yield built


@cache
def tokenizer():
    made = byte_tokenizer()
    made.pad_token = made.eos_token
    return made


def bare(model_type="llama", auto=AutoModelForCausalLM, **shape):
    return auto.from_config(AutoConfig.for_model(model_type, **SHAPE | shape))


def in_4_bits(model=None, **settings):
    """As a user's QLoRA script loads it."""
    settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True} | settings
    with tempfile.TemporaryDirectory() as folder:
        (model or bare()).save_pretrained(folder)
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, **settings)
        return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)


def adapted(model=None, kind=LoraConfig, **settings):
    """With noise in place of the adapters' zeros, so that the first step already trains all of them."""
    settings = {"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | settings
    model = get_peft_model(model or bare(), kind(**settings))
    for weight in model.parameters():
        if weight.requires_grad and not weight.any():
            torch.nn.init.normal_(weight, std=0.05)
    return model


def token_rows(count=24, longest=50):
    """Examples of unequal lengths, each with a prompt of five tokens that ends in 7."""
    random = np.random.default_rng(0)
    answers = [random.integers(10, 200, random.integers(5, longest)).tolist() for _ in range(count)]
    return [{"input_ids": [*answer[:4], 7, *answer], "labels": [-100] * 5 + answer} for answer in answers]


def padded(rows):
    return dict(DataCollatorForSeq2Seq(tokenizer())(rows))


@dataclass
class Job:
    model: Callable = adapted
    trainer: type = Trainer
    config: type = TrainingArguments
    rows: Callable = token_rows
    collator: Callable | None = padded
    arguments: dict = field(default_factory=dict)
    keywords: Callable = lambda model: {}  # more arguments for the trainer
    then: Callable = lambda trainer: None  # between making the trainer and training

    def build(self, folder, winner=None, strict=False, **arguments):
        transformers.set_seed(0)
        gc.freeze()  # each `train` begins with a full collection, which would take longer than the rest
        model, kind = self.model(), sweeper.with_winner(self.trainer, winner, strict) if winner else self.trainer
        args = self.config(str(folder), **ARGUMENTS | self.arguments | arguments)
        trainer = kind(model, args=args, train_dataset=self.rows(), data_collator=self.collator, **self.keywords(model))
        self.then(trainer)
        return trainer

    def run(self, folder, winner=None, resume=None, **settings):
        """The trainer after training. Its `update` is the change of all weights, and `warned` is what we said."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer = self.build(folder, winner, **settings)
            before = weights(trainer.model)
            trainer.train(resume_from_checkpoint=resume)
        trainer.update = weights(trainer.model) - before
        trainer.warned = [str(each.message) for each in caught if each.category is UserWarning]
        trainer.warned = [text for text in trainer.warned if re.search("winner|setup|padding:|sweep|run again", text)]
        return trainer

    def compare(self, folder, with_winner=None, tolerance=1e-4, loss_noise=0, **settings):
        """Require the same update and the same logged losses with the winner. Returns both trainers, ours first."""
        stock, ours = self.run(folder), self.run(folder, with_winner or winner(), **settings)
        assert (ours.update - stock.update).norm() < tolerance * stock.update.norm()
        np.testing.assert_allclose(
            logged(ours, "loss"), logged(stock, "loss"), rtol=max(tolerance, 1e-3), atol=loss_noise
        )
        return ours, stock


def weights(model):
    numbers = (weight for _, weight in sorted(model.named_parameters()) if not is_packed(weight))
    return torch.cat([Shard.of(weight).whole().flatten().float().cpu() for weight in numbers])


@contextmanager
def fsdp_on_cpu():
    """accelerate ignores a request for FSDP without a GPU, and gloo cannot average. This lifts both limits."""
    own_init, own_shard = AcceleratorState.__init__, torch.distributed.fsdp.fully_shard

    def init(state, *args, fsdp_plugin=None, **keywords):
        own_init(state, *args, fsdp_plugin=fsdp_plugin, **keywords)
        if fsdp_plugin and state.distributed_type == DistributedType.MULTI_CPU:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            if state.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(state.mixed_precision)

    def fully_shard(modules, **keywords):
        own_shard(modules, **keywords)
        (modules[0] if isinstance(modules, list) else modules).set_force_sum_reduction_for_comms(True)

    with (
        patch.object(AcceleratorState, "__init__", init),
        patch("torch.distributed.fsdp.fully_shard", fully_shard),
        patch.dict(os.environ),  # accelerate notes there that FSDP is in use
    ):
        yield


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


@contextmanager
def batch_shapes():
    """Yields the shapes of the ids that any model embeds in this block. A hook would be seen, and change what runs."""
    shapes, own_forward = [], torch.nn.functional.embedding

    def embedding(ids, *args, **kwargs):
        shapes.append(tuple(ids.shape))
        return own_forward(ids, *args, **kwargs)

    with patch("torch.nn.functional.embedding", embedding):
        yield shapes

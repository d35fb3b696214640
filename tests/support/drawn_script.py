"""A user's script, put together from choices: `python drawn_script.py CHOICES_AS_JSON [VIOLATION]`.

It trains in the current folder, and writes all that its user could observe to outcome.pt.
"""

import io
import json
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from jobs import ARGUMENTS, adapted, bare, padded, token_rows, weights
from torch import nn

DROPOUT = {"residual_dropout": 0.01, "attention_dropout": 0.02, "embedding_dropout": 0.03}
LORA_DROPOUT = 0.04
calls = Counter()  # of the script's own training code
rates = set()  # at which dropout has acted


def watch_dropout():
    own_dropout, own_attention, own_bernoulli = F.dropout, F.scaled_dot_product_attention, torch.Tensor.bernoulli_

    def dropout(x, p=0.5, training=True, inplace=False):
        rates.add(p * training)
        return own_dropout(x, p, training, inplace)

    def attention(*args, **kwargs):
        rates.add(kwargs.get("dropout_p", 0))
        return own_attention(*args, **kwargs)

    def bernoulli_(tensor, p):
        rates.add(round(1 - p, 6))
        return own_bernoulli(tensor, p)

    F.dropout = dropout
    F.scaled_dot_product_attention = attention
    torch.Tensor.bernoulli_ = bernoulli_


def make_model(choices):
    model = bare("starcoder2", **DROPOUT if choices.dropout else {}, bos_token_id=0, eos_token_id=0)
    dtype = torch.bfloat16 if choices.precision == "bf16 weights" else torch.float32
    if choices.loaded:
        model.save_pretrained("pretrained")
        model = transformers.AutoModelForCausalLM.from_pretrained("pretrained", dtype=dtype)
    else:
        model.to(dtype)
    if choices.trained == "LoRA":
        return adapted(model, lora_dropout=LORA_DROPOUT * choices.dropout)
    if choices.trained == "partly frozen":
        model.get_input_embeddings().requires_grad_(False)
        model.model.layers[0].requires_grad_(False)
    return model


class Doubled(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, hidden):
        return 2 * self.inner(hidden)


class Changing(transformers.TrainerCallback):
    def __init__(self, change):
        self.change = change

    def on_step_end(self, args, state, control, model, optimizer, **_):
        calls["callback"] += 1
        if state.global_step != 1:
            return
        layer = model.get_decoder().layers[0]
        norm = layer.input_layernorm.weight
        if self.change == "unfreezes" and not norm.requires_grad:
            optimizer.param_groups[0]["params"].append(norm.requires_grad_())
        elif self.change == "writes a weight":
            norm.data.mul_(2)
        elif self.change == "wraps a module":
            layer.mlp.act = Doubled(layer.mlp.act)


class OwnLoss(transformers.Trainer):
    def compute_loss(self, *args, **kwargs):
        calls["compute_loss"] += 1
        return super().compute_loss(*args, **kwargs)


class Anchored(OwnLoss):
    """It keeps the model's loss near that of the model without its adapter."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        with torch.no_grad(), model.disable_adapter():
            reference = super().compute_loss(model, inputs, False, num_items_in_batch)
        loss = loss + (loss - reference).square()
        return (loss, outputs) if return_outputs else loss


def collate(rows):
    calls["collate"] += 1
    return padded(rows)


def train(model, choices, folder, resume=None):
    settings = {"bf16": choices.precision == "autocast", "save_strategy": "steps", "save_steps": 2}
    settings |= {"eval_strategy": "steps", "eval_steps": 1} if choices.evaluates else {}
    kind = {"stock": transformers.Trainer, "own": OwnLoss, "reference pass": Anchored}[choices.loss]
    args = transformers.TrainingArguments(folder, **ARGUMENTS | settings)
    trainer = kind(model, args, collate, token_rows(), token_rows(5), callbacks=[Changing(choices.callback)])
    trainer.train(resume_from_checkpoint=resume)
    trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    return [entry for entry in trainer.state.log_history if "loss" in entry or "eval_loss" in entry]


def saved_files(model):
    """Each file's name, with its tensors' dtypes or its settings."""
    model.save_pretrained("out/final")
    if hasattr(model, "merge_and_unload"):
        model.merge_and_unload().save_pretrained("out/merged")
    found = dict.fromkeys(map(str, Path("out").rglob("*")))
    for path in Path("out").rglob("*.safetensors"):
        found[str(path)] = {name: str(tensor.dtype) for name, tensor in safetensors.torch.load_file(path).items()}
    for path in Path("out").rglob("config.json"):
        found[str(path)] = json.loads(path.read_text())
    return found


def main(choices):
    watch_dropout()
    transformers.set_seed(0)
    model = make_model(choices)
    before = weights(model)
    logs = train(model, choices, "out/first")
    if choices.resumes:
        logs += train(model, choices, "out/first", resume="out/first/checkpoint-2")
    if choices.trainers == 2:
        logs += train(model, choices, "out/second")

    torch.save(model, pickled := io.BytesIO())
    outcome = {
        "update": weights(model) - before,
        "frozen": {
            name: weight.detach().clone() for name, weight in model.named_parameters() if not weight.requires_grad
        },
        "dtypes": {name: str(weight.dtype) for name, weight in model.named_parameters()},
        "classes": {name: type(module).__name__ for name, module in model.named_modules()},
        "names sweeper": b"sweeper" in pickled.getvalue(),
        "dropout": sorted(rates - {0}),
        "calls": dict(calls),
        "logs": logs,
    }
    torch.save(outcome | {"files": saved_files(model)}, "outcome.pt")


if __name__ == "__main__":
    if sys.argv[2:] and sys.argv[2].isdigit():
        import switching

        switching.at_random(int(sys.argv[2]))
    elif sys.argv[2:]:
        import violations

        getattr(violations, sys.argv[2])()
    main(SimpleNamespace(**json.loads(sys.argv[1])))

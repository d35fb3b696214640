"""A shadow follows the user's model from call to call, and the model learns what the shadow's forward pass writes."""

from contextlib import nullcontext
from copy import deepcopy
from functools import partial
from types import MethodType

import pytest
import torch
from jobs import Job, adapted, bare, live_shadows, winner
from torch import nn
from transformers import Trainer, TrainerCallback

RECOMPUTED = winner(checkpointing={"mode": "full"})
BF16 = winner(precision={"dtype": "bf16"})


def first_layer(model):
    return model.get_base_model().model.layers[0]


class Own(Trainer):
    """Its step is the user's own code, so the model's calls are dispatched one by one."""

    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs)


class EachStep(TrainerCallback):
    def __init__(self, act):
        self.act = act

    def on_step_end(self, args, state, control, model, **_):
        self.act(model, state.global_step)


def each_step(act):
    return {"keywords": lambda _: {"callbacks": [EachStep(act)]}}


def compare(job, folder, setup=RECOMPUTED, **settings):
    """Returns both trainers, and how many shadows were built. Fused LoRA must have run on the last."""
    with live_shadows() as built:
        ours, stock = job.compare(folder, setup, **settings)
    assert any("LoRA layers" in proof for proof in ours.applied.proofs), ours.applied.left_out
    return ours, stock, len(built)


@pytest.mark.parametrize("reference_first", [False, True])
@pytest.mark.parametrize("with_gradients", [False, True])
def test_each_call_and_its_recomputation_see_the_adapter_as_it_was(reference_first, with_gradients, tmp_path):
    class Anchored(Trainer):
        def compute_loss(self, model, inputs, **_):
            def reference():
                with model.disable_adapter(), nullcontext() if with_gradients else torch.no_grad():
                    return model(**inputs).loss

            anchor = reference() if reference_first else None
            loss = model(**inputs).loss
            return loss * (1 + 10 * (loss - (reference() if anchor is None else anchor)))

    *_, shadows = compare(Job(trainer=Anchored), tmp_path)
    assert shadows <= 1 + reference_first  # one that was built with the adapter off has taken it for frozen


def test_a_recomputation_sees_the_scale_of_its_own_forward_pass(tmp_path):
    class TwoScales(Trainer):
        def compute_loss(self, model, inputs, **_):
            projection = first_layer(model).mlp.up_proj
            first = model(**inputs).loss
            projection.scale_layer(8)
            second = model(**inputs).loss
            projection.unscale_layer()
            return first + second

    assert compare(Job(trainer=TwoScales), tmp_path)[2] == 1


def set_dropout(model, step):
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = float(step == 1)  # which drops everything, and so draws the same mask in any layout


def freeze_in_turns(model, step):
    first_layer(model).mlp.up_proj.lora_B.requires_grad_(step != 1)


def write_frozen(model, step):
    first_layer(model).mlp.down_proj.base_layer.weight.data.mul_(3)


def replace_forward(model, step):
    def doubled(mlp, hidden):
        return step * 2 * type(mlp).forward(mlp, hidden)

    first_layer(model).mlp.forward = MethodType(doubled, first_layer(model).mlp)


def wrap_in_a_closure(model, step):
    own = first_layer(model).mlp.forward
    first_layer(model).mlp.forward = lambda hidden: 2 * own(hidden)


def replace_a_module(model, step):
    first_layer(model).mlp.act_fn = nn.Tanh() if step == 1 else nn.ReLU()


def replace_a_weight(model, step):
    layer = first_layer(model).mlp.down_proj.base_layer
    layer.weight = nn.Parameter(2 * layer.weight, requires_grad=False)


def replace_a_buffer(model, step):
    rope = model.get_base_model().model.rotary_emb
    rope.inv_freq = rope.inv_freq * 3


MIRRORED = [set_dropout, freeze_in_turns, write_frozen, replace_a_buffer]
REBUILT = [replace_forward, wrap_in_a_closure, replace_a_module, replace_a_weight]


@pytest.mark.parametrize("trainer", [Trainer, Own])
@pytest.mark.parametrize("change", MIRRORED + REBUILT)
def test_a_change_between_steps_reaches_the_next(change, trainer, tmp_path):
    job = Job(partial(adapted, lora_dropout=1e-12), trainer, **each_step(change))
    assert compare(job, tmp_path)[2] == (1 if change in MIRRORED else 3)


def test_train_flags_that_the_step_sets_are_followed(tmp_path):
    class WithoutDropout(Trainer):
        def compute_loss(self, model, *args, **kwargs):
            return super().compute_loss(model.eval(), *args, **kwargs)

    assert compare(Job(partial(adapted, lora_dropout=0.5), WithoutDropout), tmp_path)[2] == 1


def test_a_16_bit_copy_follows_a_frozen_weight_that_is_written_unseen(tmp_path):
    ours, _, shadows = compare(Job(**each_step(write_frozen)), tmp_path, BF16, tolerance=0.05)
    unwritten = Job().run(tmp_path, BF16)
    trained = unwritten.update != 0
    assert (ours.update - unwritten.update)[trained].norm() > 0.2 * unwritten.update.norm()
    assert shadows == 1


def test_a_model_that_changes_at_every_step_ends_up_running_as_written(tmp_path):
    with live_shadows() as built:
        ours, _ = Job(**each_step(replace_a_module), arguments={"max_steps": 16}).compare(tmp_path, tolerance=1e-3)
    assert len(built) < 12
    assert any("changes too often" in text for text in ours.warned)


class Penalised(nn.Module):
    """It leaves a loss on itself, and keeps a running mean in a buffer that it rebinds."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.calls = 0
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, hidden):
        output = self.inner(hidden - self.mean)
        self.aux_loss = output.square().mean()
        self.mean = 0.5 * self.mean + output.detach().abs().mean()
        self.calls += 1
        return output


def test_what_the_forward_pass_writes_reaches_the_model(tmp_path):
    def model():
        made = adapted()
        first_layer(made).mlp = Penalised(first_layer(made).mlp)
        return made

    class WithPenalty(Trainer):
        def compute_loss(self, model, *args, **kwargs):
            return super().compute_loss(model, *args, **kwargs) + first_layer(model).mlp.aux_loss

    ours, stock = Job(model, WithPenalty).compare(tmp_path, RECOMPUTED)
    found, expected = first_layer(ours.model).mlp, first_layer(stock.model).mlp
    assert (found.calls, found.mean.item()) == (expected.calls, pytest.approx(expected.mean.item()))
    assert "the model's forward pass writes" in ours.applied.left_out["checkpointing"]


def test_batch_norm_sees_each_batch_once(tmp_path):
    class Normalised(nn.BatchNorm1d):
        def forward(self, hidden):
            return super().forward(hidden.flatten(0, 1)).view_as(hidden)

    def model():
        made = bare()
        made.model.layers[0].post_attention_layernorm = Normalised(32)
        return made

    ours, stock = Job(model).compare(tmp_path, RECOMPUTED)
    torch.testing.assert_close(dict(ours.model.named_buffers()), dict(stock.model.named_buffers()))


def test_a_copy_made_inside_a_step_is_the_users_own(tmp_path):
    class Keeping(Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            self.kept, self.inputs = deepcopy(model), inputs
            self.expected = model(**inputs).loss
            return self.expected

    trainer = Job(trainer=Keeping).run(tmp_path, winner())
    for weight in trainer.model.parameters():
        weight.data.fill_(torch.nan)
    torch.testing.assert_close(trainer.kept(**trainer.inputs).loss, trainer.expected)

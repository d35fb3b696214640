"""The copy of a model computes by itself, in the precision that it is given, and with the user's own weights."""

import io
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from jobs import Job, adapted, bare, in_4_bits, live_shadows, winner
from planted_patches import CASES
from probes import example
from torch import nn
from transformers import Trainer

import sweeper
from sweeper.kernels.lora import Fused
from sweeper.options.plugin import Plugin
from sweeper.shadow.private import PrivateCopy, private_leaves

REACHED_FROM_OUTSIDE = []


def first_mlp(model):
    return model.get_base_model().model.layers[0].mlp


def test_the_check_is_in_fp32_although_accelerate_has_wrapped_the_model_in_autocast(tmp_path, monkeypatch):
    def backward(*args, own=Fused.backward):
        return tuple(None if each is None else 1.002 * each for each in own(*args))  # less than bf16's rounding

    job = Job(arguments={"bf16": True})
    setup = winner(precision={"dtype": "bf16"})
    assert job.compare(tmp_path, setup, tolerance=0.05)[0].applied.left_out == {}
    monkeypatch.setattr(Fused, "backward", backward)
    assert list(job.run(tmp_path, setup).applied.left_out) == ["fusion"]


def test_a_closure_calls_the_copys_module():
    model = adapted()
    own = first_mlp(model).forward
    first_mlp(model).forward = lambda hidden: 2 * own(hidden)
    model_copy = PrivateCopy(model, private_leaves(model), frozenset())
    with model_copy.guard():
        model_copy.root(input_ids=torch.tensor(example(9).ids[None])).logits.sum().backward()
    assert all(weight.grad is not None for weight in first_mlp(model_copy.root).parameters() if weight.requires_grad)
    assert all(weight.grad is None for weight in model.parameters())


def test_a_model_that_reaches_itself_through_a_global_runs_as_written(tmp_path):
    def model():
        made = adapted()
        REACHED_FROM_OUTSIDE[:] = [first_mlp(made).forward]
        first_mlp(made).forward = lambda hidden: REACHED_FROM_OUTSIDE[0](hidden)
        return made

    ours, _ = Job(model).compare(tmp_path, tolerance=1e-7)
    assert "reaches its own modules from outside" in ours.applied.left_out["fusion"]


class Collector:
    def __init__(self):
        self.seen = []

    def collect(self, module, args, output):
        self.seen.append((module, output.detach()))

    @torch.no_grad()
    def decorated(self, *given):
        self.collect(*given)


@pytest.mark.parametrize("method", ["collect", "decorated"])
def test_a_hooks_owner_sees_what_it_would_without_us(method, tmp_path):
    def collect(trainer):
        trainer.collector = Collector()
        first_mlp(trainer.model).register_forward_hook(getattr(trainer.collector, method))

    ours, stock = Job(then=collect).compare(tmp_path, winner(checkpointing={"mode": "full"}))
    assert {module for module, _ in ours.collector.seen} == {first_mlp(ours.model)}
    found, expected = ([output for _, output in trainer.collector.seen] for trainer in (ours, stock))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)
    assert any("LoRA layers" in proof for proof in ours.applied.proofs)


def test_a_4_bit_weight_keeps_its_class_and_its_compute_dtype(tmp_path):
    def outline(model):
        layer = first_mlp(model).up_proj.base_layer
        return type(layer.weight), layer.weight.quant_state.dtype, layer.compute_dtype

    job = Job(lambda: adapted(in_4_bits(bare(hidden_size=64, intermediate_size=128))))
    with live_shadows() as built:
        ours, stock = job.compare(tmp_path, winner(precision={"dtype": "bf16"}), tolerance=0.05, strict=True)
    assert outline(ours.model) == outline(stock.model)
    assert outline(built[0].root)[0] is outline(stock.model)[0]


def test_tied_weights_get_the_gradients_of_both_uses(tmp_path):
    Job(partial(bare, tie_word_embeddings=True)).compare(tmp_path, strict=True)


@dataclass
class Meddling(sweeper.Option):
    how: str

    def install(self, target, change):
        weight = target.layers[0].input_layernorm.weight
        if self.how == "writes":
            weight.data.mul_(2)
            target.layers[0].input_layernorm.register_forward_hook(lambda _, args, output: output / 2)
        else:
            target.layers[0].input_layernorm.weight = nn.Parameter(weight.detach().clone())
        change.proofs.append("meddling")


@pytest.mark.parametrize("how", ["writes", "replaces"])
def test_an_option_of_the_users_that_touches_a_shared_weight_is_left_out(how, tmp_path, monkeypatch):
    monkeypatch.setattr("my_options.Meddling", Meddling, raising=False)
    setup = winner()
    values = {"_target_": "my_options.Meddling", "how": how}
    setup.setup = setup.setup.with_option("mine", Plugin(values, twin_values=values))
    ours, _ = Job(bare).compare(tmp_path, setup)
    assert list(ours.applied.left_out) == ["mine"]
    assert how in ours.applied.left_out["mine"]


@pytest.mark.parametrize("name", ["modules_wrapped", "keys_and_values_interleaved", "inputs_padded_to_16"])
def test_a_patch_that_rearranges_the_model_stays_on_it_and_is_shadowed(name, tmp_path):
    (patch,) = (word.partition("=")[2] for word in CASES[name].overrides if word.startswith("kernels.patch"))
    setup = winner(kernels={"patch": patch}, fusion={"loss": False, "lora": "peft"})

    def patched():
        sweeper.apply(model := bare(), setup).undo()
        return model

    ours, _ = Job(patched, arguments={"remove_unused_columns": False}).compare(tmp_path, setup)
    assert "kernels" not in ours.applied.left_out
    assert any(patch in proof for proof in ours.applied.proofs)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_afterwards_the_model_is_the_users_own(dtype, tmp_path):
    def outline(model):
        modules = {name: (type(module), set(vars(module))) for name, module in model.named_modules()}
        frozen = {name: weight for name, weight in model.named_parameters() if not weight.requires_grad}
        return modules, model.config.to_dict(), frozen

    class Own(Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs)

    for kind in (Trainer, Own):
        ours, stock = Job(trainer=kind).compare(tmp_path, winner(precision={"dtype": dtype}), tolerance=0.05)
        (*found, frozen), (*expected, expected_frozen) = outline(ours.model), outline(stock.model)
        assert found == expected
        torch.testing.assert_close(frozen, expected_frozen, rtol=0, atol=0)
        torch.save(ours.model, saved := io.BytesIO())
        assert b"sweeper" not in saved.getvalue()

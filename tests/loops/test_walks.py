"""The libraries' walks through a model give the same results when they are shortened."""

from contextlib import contextmanager
from operator import attrgetter
from unittest.mock import patch

import pytest
import torch
from jobs import adapted
from peft import PeftModel, get_model_status
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from sweeper.loops.trainer.walks import QuickWalks
from sweeper.models.state import State


@contextmanager
def later_batch(model, meanwhile=lambda: None):
    walks = QuickWalks()
    walks.look_at(model)
    model.train()
    meanwhile()
    walks.look_at(model)
    with walks.taken(is_librarys=True):
        yield


def test_a_model_in_train_mode_is_not_walked():
    model = adapted()
    with later_batch(model), patch.object(nn.Module, "children", side_effect=AssertionError):
        assert model.train() is model


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.get_base_model().model.norm.eval(),
        lambda model: model.get_base_model().add_module("added", nn.Dropout().eval()),
    ],
)
def test_a_module_in_eval_mode_is_put_in_train_mode(change):
    model = adapted()
    with later_batch(model, lambda: change(model)):
        model.train()
    assert all(module.training for module in model.modules())


def test_the_users_own_train_method_runs_each_time():
    class Counting(nn.Identity):
        calls = 0

        def train(self, mode=True):
            self.calls += 1
            return super().train(mode)

    model = nn.Sequential(Counting())
    with later_batch(model):
        model.train()
    assert model[0].calls == 2


def test_modules_come_in_the_same_order():
    model = adapted()
    expected = list(model.modules())
    with later_batch(model):
        assert list(model.modules()) == expected


@pytest.mark.parametrize(
    "change",
    [
        lambda inner: inner.model.norm.add_module("added", nn.Identity()),
        lambda inner: inner.model.layers.pop(0),
        lambda inner: delattr(inner, "lm_head"),
    ],
)
def test_a_walk_follows_a_change_in_the_same_batch(change):
    model = adapted()
    with later_batch(model):
        before = list(model.modules())
        change(model.get_base_model())
        after = list(model.modules())
    assert before != after == list(model.modules())


@pytest.mark.parametrize("switched_off", [0, 1, None])
@pytest.mark.parametrize("saved", [[], ["lm_head"]])
@pytest.mark.parametrize("fields", [["enabled"], ["enabled", "trainable_params"]])
def test_the_status_of_adapters_is_pefts_own_even_if_it_is_read_late(switched_off, saved, fields):
    model, walks, read = adapted(modules_to_save=saved), QuickWalks(), attrgetter(*fields)
    for _ in range(3):
        model.base_model.enable_adapter_layers()
        for layer in [module for module in model.modules() if hasattr(module, "lora_A")][:switched_off]:
            layer.enable_adapters(False)
        expected = model.get_model_status()
        walks.look_at(model)
        with walks.taken(is_librarys=True):
            status = model.get_model_status()
            model.base_model.disable_adapter_layers()
            assert read(status) == read(expected)


def test_adapters_come_back_after_each_reference_pass_and_only_the_first_asks_peft():
    model, walks = adapted(), QuickWalks()
    expected = model.get_model_status()
    with patch.object(PeftModel, "get_model_status", autospec=True, side_effect=get_model_status) as asked:
        for _ in range(3):
            walks.look_at(model)
            with walks.taken(is_librarys=True), model.disable_adapter():
                assert get_model_status(model).enabled is False
            assert get_model_status(model) == expected
    assert asked.call_count == 1


def flags_of(model):
    layers = [(each.training, getattr(each, "disable_adapters", None)) for each in model.modules()]
    return [flags for flags in layers if not callable(flags[1])], [each.requires_grad for each in model.parameters()]


BETWEEN_STEPS = {
    "nothing": lambda model: None,
    "freezing": lambda model: next(each for each in model.parameters() if each.requires_grad).requires_grad_(False),
    "switching off": lambda model: model.base_model.disable_adapter_layers(),
    "eval": lambda model: model.eval(),
}


@pytest.mark.parametrize("change", BETWEEN_STEPS)
@pytest.mark.parametrize("saved", [[], ["lm_head"]])
@pytest.mark.parametrize("with_gradients", [False, True])
def test_a_reference_pass_gives_pefts_result_and_leaves_its_flags(change, saved, with_gradients):
    def outcomes(is_quick):
        torch.manual_seed(0)
        model, walks = adapted(modules_to_save=saved, init_lora_weights=False), QuickWalks()
        for _ in range(2):
            walks.look_at(model)
            for _ in range(2):
                with walks.taken(is_quick), torch.set_grad_enabled(with_gradients), model.disable_adapter():
                    logits = model(torch.tensor([[5, 6, 7]])).logits
                yield logits.tolist(), logits.requires_grad, flags_of(model)
            BETWEEN_STEPS[change](model)

    assert list(outcomes(is_quick=True)) == list(outcomes(is_quick=False))


def test_peft_resets_each_layer_once_in_a_step_whose_reference_passes_find_one_state():
    model = adapted()
    layers = sum(isinstance(module, BaseTunerLayer) for module in model.modules())
    own = BaseTunerLayer.enable_adapters
    states = []
    with patch.object(BaseTunerLayer, "enable_adapters", autospec=True, side_effect=own) as switch, later_batch(model):
        for _ in range(3):
            with torch.no_grad(), model.disable_adapter():
                states.append(State(model))
                assert states[0].holds()
    assert switch.call_count == layers


def test_a_models_state_holds_from_batch_to_batch():
    class Walking(nn.Sequential):
        def forward(self, inputs):
            self.train()
            return inputs * len(list(self.modules()))

    model = Walking(nn.Linear(2, 2))
    with later_batch(model):
        state = State(model)
    with later_batch(model):
        assert state.holds()

"""What a CUDA graph must be captured again for, and what it need not."""

import pytest
import torch
from jobs import adapted
from peft import LoraConfig
from torch import nn

from sweeper.models.state import State

CHANGES = {
    "eval": lambda model, layer: model.eval(),
    "rate": lambda model, layer: setattr(layer.lora_dropout.default, "p", 0.2),
    "scale": lambda model, layer: layer.scale_layer(2),
    "merged": lambda model, layer: layer.merge(),
    "adapter": lambda model, layer: model.add_adapter("other", LoraConfig(target_modules=["q_proj"])),
    "hook": lambda model, layer: layer.register_forward_hook(print),
    "forward": lambda model, layer: setattr(layer.base_layer, "forward", torch.tanh),
    "module": lambda model, layer: layer.lora_dropout.update({"default": nn.Identity()}),
    "unfrozen": lambda model, layer: layer.base_layer.requires_grad_(),
    "storage": lambda model, layer: setattr(layer.base_layer.weight, "data", layer.base_layer.weight.clone()),
    "tensor": lambda model, layer: setattr(layer, "table", torch.ones(3)),
    "config": lambda model, layer: setattr(model.config, "num_hidden_layers", 1),
}


@pytest.fixture
def model():
    model = adapted(lora_dropout=0.1).train()
    model.get_decoder().layers[0].self_attn.q_proj.table = torch.zeros(3)
    return model


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_noticed(model, name):
    state = State(model)
    CHANGES[name](model, model.get_decoder().layers[0].self_attn.q_proj)
    assert not state.holds()


def test_training_and_a_reference_pass_leave_it_as_it_was(model):
    state, ids = State(model), torch.arange(9)[None]
    model(input_ids=ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters()).step()
    with model.disable_adapter():
        assert not state.holds()
    assert state.holds()

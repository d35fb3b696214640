import pytest
import torch
from jobs import adapted, bare
from torch import nn

from sweeper.models.traversal import RememberedParameters, modules_of, quick_parameters


def test_the_quick_walks_equal_torchs_with_tied_weights_and_a_cycle():
    model = adapted(bare(tie_word_embeddings=True))
    model.get_decoder().owner, model.get_decoder().norm = nn.ModuleList([model]), None
    expected = list(map(id, model.parameters()))
    assert modules_of(model) == list(model.modules())
    with quick_parameters(model, RememberedParameters(model)):
        assert "parameters" in vars(model)
        assert list(map(id, model.parameters())) == expected
    assert "parameters" not in vars(model)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.add_adapter("other", model.peft_config["default"]),
        lambda model: model.get_decoder().layers.pop(0),
        lambda model: model.get_decoder().norm.register_parameter("bias", nn.Parameter(torch.zeros(1))),
        lambda model: model.get_decoder().norm._parameters.update(weight=nn.Parameter(torch.zeros(1))),
        lambda model: setattr(model.get_decoder().norm, "_parameters", {}),
        lambda model: model.get_decoder().layers[0].mlp.act_fn.add_module("inner", nn.Linear(1, 1)),
    ],
)
def test_the_quick_parameters_follow_a_change_of_the_model(change):
    model = adapted(bare())
    with quick_parameters(model, RememberedParameters(model)):
        before = list(model.parameters())
        change(model)
        assert list(map(id, model.parameters())) == list(map(id, nn.Module.parameters(model))) != list(map(id, before))
        assert not list(model.parameters(recurse=False))

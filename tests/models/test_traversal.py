from jobs import adapted, bare
from torch import nn

from sweeper.models.traversal import modules_of, quick_parameters


def test_the_quick_walks_equal_torchs_with_tied_weights_and_a_cycle():
    model = adapted(bare(tie_word_embeddings=True))
    model.get_decoder().owner, model.get_decoder().norm = nn.ModuleList([model]), None
    expected = list(map(id, model.parameters()))
    assert modules_of(model) == list(model.modules())
    with quick_parameters(model):
        assert "parameters" in vars(model)
        assert list(map(id, model.parameters())) == expected
    assert "parameters" not in vars(model)

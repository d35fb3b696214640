"""In fp32, replaying hides rounding and nothing more."""

from types import SimpleNamespace

import pytest
import torch

from sweeper.loops.script.log_probs import replaying

TOKENS = 3000
TRUE = -12 * torch.rand(2, TOKENS, generator=torch.Generator().manual_seed(0))
SIGNS = torch.ones(TOKENS).index_fill(0, torch.arange(0, TOKENS, 2), -1)
ERRORS = {  # of the second sequence, and whether each is taken for rounding
    "rounding": (1e-5 * SIGNS, True),
    "a bias as small as rounding": (torch.full((TOKENS,), 1e-5), False),
    "errors that cancel": (1e-3 * SIGNS, False),
    "one token": (torch.zeros(TOKENS).index_fill(0, torch.tensor(7), 0.02), False),
}


class Model(torch.nn.Module):
    def forward(self, log_probs):
        return SimpleNamespace(log_probs=log_probs)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("name", ERRORS)
def test_a_sequence_keeps_its_own_values_if_they_are_wrong_in_fp32(name, exact):
    (errors, is_rounding), model = ERRORS[name], Model()
    own = (TRUE + torch.stack([1e-5 * SIGNS, errors])).requires_grad_()
    with replaying([model], [TRUE.numpy()], exact) as seen:
        given = model(own).log_probs
    assert torch.equal(given[0], TRUE[0])
    assert torch.equal(given[1], TRUE[1] if is_rounding or not exact else own[1])
    assert torch.equal(torch.from_numpy(seen[0]), own)
    assert torch.equal(torch.autograd.grad(given, own, TRUE)[0], TRUE)
    assert model(own).log_probs is own

"""fp32 checks on a head like a trained one: a large vocabulary, mostly improbable, whose rows point one way."""

import json
from copy import deepcopy

import pytest
import torch
from jobs import bare, tokenizer
from lab import row

from sweeper.integrations.sandbox import in_fp32
from sweeper.models.precise_head import precise_head


def trained_like():
    torch.manual_seed(0)
    model = bare("phi", vocab_size=100_000, hidden_size=16)
    with torch.no_grad():
        model.lm_head.weight.mul_(0.3).add_(torch.randn(16) / 3)
        model.lm_head.bias[260:] = -13
    return model


def gradients(head, hidden):
    logits = head(hidden := hidden.to(head.weight).requires_grad_())
    logits /= 0.9  # in place, as a temperature may be applied
    return torch.autograd.grad(-logits.double().log_softmax(-1)[..., 7].sum(), [hidden, head.weight, head.bias])


@pytest.mark.parametrize("shape", [(1, 16), (1, 2, 16), (3, 5, 16)], ids=str)
@pytest.mark.parametrize("block", [precise_head, lambda model: in_fp32([model])], ids=["alone", "start-up check"])
def test_the_gradients_are_those_of_fp64_for_any_number_of_rows(block, shape):
    model, hidden = trained_like(), torch.randn(shape)
    true = gradients(deepcopy(model.lm_head).double(), hidden)
    with block(model):
        found = gradients(model.lm_head, hidden)
    for own, expected in zip(found, true, strict=True):
        assert (own - expected).norm() < 5e-5 * expected.norm()
    assert "forward" not in vars(model.lm_head)


def test_plain_fp32_is_equivalent_on_answers_of_one_token(lab, tmp_path):
    trained_like().save_pretrained(tmp_path / "model")
    tokenizer().save_pretrained(tmp_path / "model")
    lines = (json.dumps({"prompt": f"{'+'.join('1' * n)}=", "completion": str(n % 10)}) for n in range(2, 30))
    (tmp_path / "sums.jsonl").write_text("\n".join(lines))
    report = lab.sweep(f"model={tmp_path / 'model'}", f"data={tmp_path / 'sums.jsonl'}", "precision=fp32")
    assert row(report).verdict == "equivalent", row(report).reason
    assert row(report).errors.grad < 5e-5

"""fp32 checks on a head like a trained one: a large vocabulary, mostly improbable, whose rows point one way."""

import json
from copy import deepcopy

import pytest
import torch
from jobs import adapted, bare, tokenizer, winner
from lab import row
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode
from trl_jobs import sft

from sweeper.models.precise_head import BLOCK, precise_head
from sweeper.models.upcasting import upcast_narrow_weights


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
    loss = cross_entropy(logits.flatten(0, -2), torch.full([logits.shape[:-1].numel()], 7))
    return torch.autograd.grad(loss, [hidden, head.weight, head.bias])


@pytest.mark.parametrize("shape", [(1, 16), (1, 2, 16), (3, 5, 16)], ids=str)
def test_the_gradients_are_those_of_fp64_for_any_number_of_rows(shape):
    model, hidden = trained_like(), torch.randn(shape)
    true = gradients(deepcopy(model.lm_head).double(), hidden)
    with precise_head(model):
        found = gradients(model.lm_head, hidden)
    for own, expected in zip(found, true, strict=True):
        assert (own - expected).norm() < 5e-5 * expected.norm()
    assert "forward" not in vars(model.lm_head)


def test_a_16_bit_head_and_embedding_are_never_whole_in_fp32():
    def gradient(model):
        norm = model.model.final_layernorm.float().requires_grad_()
        with precise_head(model):
            model(ids := torch.arange(0, 90_000, 9_000)[None], labels=ids).loss.backward()
        return norm.weight.grad

    class Sizes(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            is_in_fp32 = getattr(result, "dtype", None) is torch.float32 and not result.is_meta
            if is_in_fp32 and result.shape[-1:] == (16,):
                self.largest = max(self.largest, len(result))
            return result

    narrow = trained_like().bfloat16().requires_grad_(False)
    expected = gradient(deepcopy(narrow).float())
    upcast_narrow_weights(narrow)
    with Sizes() as sizes:
        found = gradient(narrow)
    assert sizes.largest == BLOCK
    assert (found - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("setup", ["fusion=none", "fusion=all compile=layers"])
@pytest.mark.slow
def test_fp32_is_equivalent_on_answers_of_one_token(setup, lab, tmp_path):
    trained_like().save_pretrained(tmp_path / "model")
    tokenizer().save_pretrained(tmp_path / "model")
    lines = (json.dumps({"prompt": f"{'+'.join('1' * n)}=", "completion": str(n % 10)}) for n in range(2, 30))
    (tmp_path / "sums.jsonl").write_text("\n".join(lines))
    inputs = f"model={tmp_path / 'model'}", f"data={tmp_path / 'sums.jsonl'}"
    cell = row(lab.sweep(*inputs, "precision=fp32", *setup.split()), *setup.split())
    assert cell.verdict == "equivalent", cell.reason
    assert cell.errors.grad < 5e-5


def test_our_step_passes_for_trls_whose_softmax_is_more_precise_than_torchs(tmp_path):
    assert sft(model=lambda: adapted(trained_like())).run(tmp_path, winner(), max_steps=1).applied.left_out == {}

"""The fused loss inside a model's own forward pass, whatever is done with its logits afterwards."""

import copy
import pickle

import extension
import pytest
import torch
from jobs import bare, padded, token_rows

from sweeper.kernels import cross_entropy
from sweeper.models.own_loss import OwnLoss
from sweeper.models.traversal import trainable_weights

USES = {
    "none": lambda out: out.loss,
    "only the shape": lambda out: out.loss * out.logits.float().detach().shape[-1],
    "a z-loss": lambda out: out.loss + out.logits.logsumexp(-1).square().mean(),
    "a slice, cast first": lambda out: out.loss + out.logits.double()[:, :-1].square().mean(),
    "in place": lambda out: out.logits.div_(2).square().mean() + out.logits[0, 0, 0],
    "a cast, made before a write": lambda out: (out.logits.double(), out.logits.div_(2))[0].square().mean(),
    "an accuracy": lambda out: out.loss * out.logits.argmax(-1).float().mean(),
    "the likeliest position": lambda out: out.loss * out.logits.argmax(1).float().mean(),
    "a list": lambda out: out.loss * out.logits.tolist()[0][0][0],
    "an array": lambda out: out.loss * float(out.logits.detach().numpy().max()),
    "a pickle": lambda out: out.loss * pickle.loads(pickle.dumps(out.logits.detach())).max(),
    "a copy": lambda out: out.loss * copy.deepcopy(out.logits.detach()).max(),
}


def outcome(model, use, **inputs):
    loss = use(model(**padded(token_rows(3)) | inputs))
    first = torch.autograd.grad(loss, trainable_weights(model), retain_graph=True)
    again = torch.autograd.grad(loss, trainable_weights(model))
    return [loss, *first, *again]


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize("inputs", [{}, {"num_items_in_batch": 500}])
def test_it_gives_the_models_own_results(name, inputs):
    torch.manual_seed(0)
    model = bare()
    own_loss = OwnLoss(model, cross_entropy.plain, chunk=16)
    with own_loss.fusing():
        found = outcome(model, USES[name], **inputs)
    torch.testing.assert_close(found, outcome(model, USES[name], **inputs), rtol=1e-4, atol=1e-4)
    assert (own_loss.has_fused, own_loss.logits_are_read) == (
        True,
        name not in ("none", "only the shape", "an accuracy"),
    )


def test_the_logits_do_not_follow_a_later_write_to_the_hidden_states():
    def use(out):
        out.hidden_states[-1].mul_(3)
        return out.loss + out.logits.square().mean() + out.hidden_states[-1].sum()

    model = bare()
    model.lm_head.requires_grad_(False)  # or torch would refuse the write
    with OwnLoss(model, cross_entropy.plain, chunk=16).fusing():
        found = outcome(model, use, output_hidden_states=True)
    torch.testing.assert_close(found, outcome(model, use, output_hidden_states=True), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_cpp_extension_finds_the_logits_in_their_memory():
    model = bare()
    with OwnLoss(model, cross_entropy.plain, chunk=16).fusing():
        logits = model(**padded(token_rows(3))).logits
    expected = model(**padded(token_rows(3))).logits
    torch.testing.assert_close(extension.load().square(logits.double().float()), expected.detach().square())


def test_a_model_that_caps_its_logits_keeps_its_own_loss():
    model = bare("gemma2", head_dim=8, final_logit_softcapping=0.5)
    own_loss = OwnLoss(model, cross_entropy.plain, chunk=16)
    with own_loss.fusing():
        found = outcome(model, USES["none"])
    torch.testing.assert_close(found, outcome(model, USES["none"]))
    assert not own_loss.has_fused


@pytest.mark.parametrize("count", [None, 5])
def test_a_batch_without_labels_has_the_models_own_loss_and_gradient(count):
    model = bare()
    inputs = {"labels": torch.full_like(padded(token_rows(3))["labels"], -100), "num_items_in_batch": count}
    with OwnLoss(model, cross_entropy.plain, chunk=16).fusing():
        found = outcome(model, USES["none"], **inputs)
    torch.testing.assert_close(found, outcome(model, USES["none"], **inputs), equal_nan=True)

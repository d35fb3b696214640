"""The winner in the user's own training loop."""

import importlib
import sys
from dataclasses import replace

import pytest
import torch
from jobs import Job, adapted, bare, token_rows, winner
from trainers import as_rows, assert_is_the_reference, gradient, new_model

import sweeper
from sweeper.errors import BadInput, Unsupported
from sweeper.records import files


def test_a_plain_loop(tuned):
    folder, examples = tuned
    applied = sweeper.apply(model := new_model(), sweeper.load_winner(folder / "winner.yaml"))
    batches = applied.split(as_rows(examples))
    for batch in batches:
        applied.loss(batch).backward()
    assert 1 < len(batches) < 6
    assert_is_the_reference(gradient(model), examples)
    with pytest.raises(BadInput, match="unshifted"):
        applied.split([{"input_ids": [1, 2, 3], "labels": [2, 3, -100]}])


def test_a_model_whose_own_loss_is_another_is_refused_on_the_first_batch():
    model = bare()
    plain = model.loss_function
    model.loss_function = lambda logits, **more: plain(logits, **more) + 0.01 * logits.logsumexp(-1).square().mean()
    applied = sweeper.apply(adapted(model), winner())
    with pytest.raises(BadInput, match=r"not that of this model's forward\(labels=...\): the loss is off by"):
        applied.loss(applied.split(token_rows(4))[0])
    assert all(weight.grad is None for weight in model.parameters())


def test_two_winners_can_take_turns_on_one_model():
    applied = sweeper.apply(model := adapted(), winner())
    assert sweeper.apply(model, winner()) is applied
    other = sweeper.apply(model, winner(budget={"tokens": 64}))
    assert len(other.split(token_rows())) > len(applied.split(token_rows()))
    gradients = []
    for each in (applied, other, applied):
        model.zero_grad()
        for batch in each.split(token_rows()):
            each.loss(batch).backward()
        gradients.append(gradient(model))
    torch.testing.assert_close(gradients[1:], [gradients[0]] * 2)


@pytest.mark.parametrize("slope", [1.0, 1.1])
def test_a_patch_whose_source_has_changed_is_checked_again(slope, tmp_path, monkeypatch):
    source = "def patch(model):\n    model.model.layers[0].mlp.act_fn.forward = lambda x: x * ({} * x).sigmoid()\n"
    (path := tmp_path / "edited.py").write_text(source.format(1))
    swept = replace(winner(kernels={"patch": "edited.patch"}), sources={str(path): files.file_digest(path)})
    path.write_text(source.format(slope))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "edited", raising=False)
    importlib.invalidate_caches()
    torch.manual_seed(0)
    if slope == 1:
        with pytest.warns(UserWarning, match="edited.py has changed since the sweep"):
            sweeper.apply(bare(), swept, add_adapter=adapted)
    else:
        with pytest.raises(Unsupported, match=r"with edited\.patch, the (loss|gradient).* is off by"):
            sweeper.apply(bare(), swept, add_adapter=adapted)
        assert "edited.patch" in Job(bare).compare(tmp_path, swept)[0].applied.left_out["kernels"]

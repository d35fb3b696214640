"""The winner in the user's own training loop."""

import importlib
import sys
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from jobs import Job, adapted, bare, padded, token_rows, weights, winner
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from trainers import as_rows, assert_is_the_reference, gradient, new_model
from tuning import python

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


def trained(model, loss_of, steps=2):
    """The weight change after these steps of SGD. `loss_of` takes a rank's examples, and runs the backward passes."""
    before = weights(model)
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=0.1)
    for step in range(steps):
        loss_of(token_rows()[6 * step + 3 * dist.get_rank() :][: 2 + dist.get_rank()])
        optimizer.step()
        optimizer.zero_grad()
    return weights(model) - before


def distributed(layout):
    torch.manual_seed(0)
    model = adapted(bare(num_hidden_layers=1), target_modules=["q_proj", "v_proj"])
    if layout == "ddp":
        return DistributedDataParallel(model)
    for unit in (*model.get_decoder().layers, model):
        fully_shard(unit, mesh=init_device_mesh("cpu", (2,))).set_force_sum_reduction_for_comms(True)
    return model


def on_each_rank(layout):
    dist.init_process_group("gloo")
    plain, model = distributed(layout), distributed(layout)
    expected = trained(plain, lambda rows: plain(**padded(rows)).loss.backward())
    applied = sweeper.apply(model, winner(budget={"tokens": 64}))

    def under_the_winner(rows):
        for batch in applied.split(rows):
            applied.loss(batch).backward()

    assert (trained(model, under_the_winner) - expected).norm() < 1e-4 * expected.norm()
    assert any("LoRA layers" in proof for proof in applied.proofs)
    for ours, own in zip(model.modules(), plain.modules(), strict=True):
        assert (type(ours).__name__, "forward" in vars(ours)) == (type(own).__name__, False)


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_a_plain_loop_on_two_ranks(layout, tmp_path):
    status, output = python(tmp_path, __file__, layout, launcher="torchrun")
    assert status == 0, output[-4000:]


def test_evaluation_in_a_plain_loop_is_the_models_own():
    applied = sweeper.apply(model := adapted(), winner(precision={"dtype": "bf16"}))
    (batch,) = applied.split(token_rows(1))
    applied.loss(batch).backward()
    with torch.no_grad():
        expected = model(**padded(token_rows(1))).loss
        assert applied.loss(batch) == pytest.approx(expected.item(), rel=1e-6)
        with applied.autocast():
            assert model(**padded(token_rows(1))).logits.dtype is torch.bfloat16
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}


if __name__ == "__main__":
    on_each_rank(sys.argv[1])

"""Whatever is done with a tensor that has gaps gives what the complete tensor would."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from sweeper.models.gaps import Gaps

REAL = torch.arange(4) < torch.tensor([[4], [2], [1]])
LABELS = torch.zeros(3, 4).long().where(REAL, -100)
WEIGHT = torch.linspace(-1, 1, 25).view(5, 5)

KEEPING_ROWS = [
    lambda x: x.contiguous(),
    lambda x: x.double().float(),
    lambda x: x.flatten(0, 1).view(3, 4, -1),
    lambda x: F.linear(x, WEIGHT),
    lambda x: (x / 2).tanh() * 2,
    lambda x: x[None][0, :, :],
    lambda x: F.silu(F.layer_norm(x, [5]) + WEIGHT[0]).relu(),
    lambda x: F.dropout(x, 0.3),
]
MIXING_ROWS = [
    lambda x: x.flip(1),
    lambda x: F.layer_norm(x, [4, 5]),
    lambda x: F.relu(x.clone(), inplace=True),
    lambda x: x.view(3, -1).roll(1, 1).view(3, 4, 5),
    lambda x: x - x.mean(1, keepdim=True),
    lambda x: x.clone().add_(1),
    lambda x: x[:, [3, 2, 1, 0]],
]
DISCARDING = [
    lambda x: x[:, 0],
    lambda x: x[REAL],
    lambda x: REAL[..., None].expand(x.size()) * x,
    lambda x: x.masked_fill(~REAL[..., None], -1),
    lambda x: F.cross_entropy(x.reshape(-1, x.shape[-1]), LABELS.flatten(), label_smoothing=0.1),
]
READING = [
    lambda x: x[:, 1] + 0,
    lambda x: x * x,
    lambda x: x[..., 0].sum(),
    lambda x: (x * ~REAL[..., None]).sum(),
    lambda x: x.masked_fill(REAL[..., None], 0),
    lambda x: x.argmax(-1),
    lambda x: F.cross_entropy(x.flatten(0, 1), LABELS.flatten().relu()),
    lambda x: torch.cat([x.data, x.detach()]),
    lambda x: torch.tensor(x.tolist()),
    lambda x: pickle.loads(pickle.dumps(x)),
    copy.deepcopy,
    lambda x: torch.func.vmap(lambda factor: (x * factor).sum())(torch.ones(2)),
    lambda x: torch.func.grad(lambda factor: (x * factor).sum())(torch.ones(())),
    torch.inference_mode()(lambda x: x.tanh().sum()),
]


def with_gaps():
    complete = torch.randn(3, 4, 5, generator=torch.Generator().manual_seed(0))
    gaps = Gaps(on_read=lambda: None)
    missing = ~REAL[..., None]
    return gaps.mark(complete.masked_fill(missing, 9), missing, complete.clone), complete, gaps


def through(operations, tensor):
    torch.manual_seed(0)
    for operation in operations:
        tensor = operation(tensor)
    return tensor


@given(st.lists(st.sampled_from(KEEPING_ROWS + MIXING_ROWS), max_size=4), st.sampled_from(DISCARDING + READING))
def test_any_chain_of_operations_gives_the_complete_tensors_result(operations, last):
    gapped, complete, _ = with_gaps()
    assert through([*operations, last], gapped).tolist() == through([*operations, last], complete).tolist()


@pytest.mark.parametrize("last", DISCARDING)
def test_the_usual_losses_need_no_values_in_the_gaps(last):
    gapped, _, gaps = with_gaps()
    assert type(through([*KEEPING_ROWS, last], gapped)) is torch.Tensor
    assert not gaps.are_read


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_gets_the_complete_values_and_gradients_under_autocast():
    summed = torch.jit.CompilationUnit("def summed(x):\n    return (x * x).sum()\n").summed
    found = []
    for hidden in with_gaps()[:2]:
        weight = WEIGHT.clone().requires_grad_()
        with torch.autocast("cpu", torch.bfloat16):
            logits = F.linear(hidden, weight)
        loss = summed(logits.float())
        found.append([loss.item(), torch.autograd.grad(loss, weight)[0].tolist()])
    assert found[0] == found[1]

"""Whatever is done with a tensor that has gaps gives what the complete tensor would."""

import copy
import pickle
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from sweeper.models.gaps import Gaps

REAL = torch.arange(4) < torch.tensor([[4], [2], [1]])
LABELS = torch.zeros(3, 4).long().where(REAL, -100)
WEIGHT = torch.linspace(-1, 1, 25).view(5, 5)

IDS = torch.arange(12).view(3, 4) % 5


def writes_an_operand_afterwards(x):
    offset = torch.ones(5)
    result = x + offset
    offset.zero_()
    return result


def accuracy(x):
    with torch.no_grad():
        return ((x[:, :-1].argmax(-1) == IDS[:, 1:]) & REAL[:, 1:]).float()


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, upstream):
        return 3 * ctx.saved_tensors[0] ** 2 * upstream


KEEPING_ROWS = [
    lambda x: x.contiguous(),
    lambda x: x.double().float(),
    lambda x: x.flatten(0, 1).reshape(3, 4, -1),
    lambda x: F.linear(x, WEIGHT),
    lambda x: (x / 2).tanh() * 2,
    lambda x: x[None][0, :, :],
    lambda x: F.silu(F.layer_norm(x, [5]) + WEIGHT[0]).relu(),
    lambda x: F.dropout(x, 0.3),
    lambda x: x.log_softmax(-1),
    lambda x: x - torch.logsumexp(x, dim=2, keepdim=True),
    lambda x: -F.softmax(x, dim=-1) * x,
    lambda x: F.normalize(x, dim=-1) @ WEIGHT.T,
    lambda x: x.transpose(1, 2).permute(0, 2, 1).unsqueeze(0).squeeze(0),
    lambda x: 1 - torch.minimum(x.clamp(-2, 2).exp(), F.logsigmoid(x) ** 2),
    lambda x: x - x.mean(-1, keepdim=True).detach() * 0.5,
]
MIXING_ROWS = [
    lambda x: x.flip(1),
    lambda x: F.layer_norm(x, [4, 5]),
    lambda x: F.relu(x.clone(), inplace=True),
    lambda x: x.reshape(3, -1).roll(1, 1).view(3, 4, 5),
    lambda x: x - x.mean(1, keepdim=True),
    lambda x: x.clone().add_(1),
    lambda x: x[:, [3, 2, 1, 0]],
    lambda x: x.reshape(3, 5, 4).transpose(1, 2),
    lambda x: x.softmax(1),
    lambda x: x.gather(1, torch.tensor([3, 0, 1, 1]).view(1, 4, 1).expand(3, 4, 5)),
    lambda x: x + x[:, 1:2],
    lambda x: x / (x[:, -1:].abs() + 1),
    lambda x: torch.where(x > 0, x, 0),
    lambda x: (x * 40).exp().clamp(max=3).detach() + x,
    writes_an_operand_afterwards,
]
DISCARDING = [
    lambda x: x[:, 0],
    lambda x: x[REAL],
    lambda x: REAL[..., None].expand(x.size()) * x,
    lambda x: x.masked_fill(~REAL[..., None], -1),
    lambda x: F.cross_entropy(x.reshape(-1, x.shape[-1]), LABELS.flatten(), label_smoothing=0.1),
    lambda x: F.cross_entropy(x.transpose(1, 2), LABELS),
    lambda x: F.cross_entropy(x.flatten(0, 1), IDS.flatten(), reduction="none") * REAL.flatten(),
    lambda x: F.nll_loss(x.permute(0, 2, 1), LABELS, reduction="none"),
    lambda x: (x.gather(-1, IDS[..., None]).squeeze(-1) * REAL).sum(1),
    lambda x: torch.where(REAL, x.sum(-1), 0),
    lambda x: x.sum(-1).where(REAL, 0),
    lambda x: x.masked_select(REAL[..., None]),
    lambda x: x[torch.arange(3), REAL.sum(1) - 1],
    accuracy,
    partial(checkpoint, lambda x: F.cross_entropy(F.linear(x, WEIGHT).transpose(1, 2), LABELS), use_reentrant=False),
]
READING = [
    lambda x: x[:, 1] + 0,
    lambda x: x * x,
    lambda x: x[..., 0].sum(),
    lambda x: (x * ~REAL[..., None]).sum(),
    lambda x: x.masked_fill(REAL[..., None], 0),
    lambda x: x.argmax(-1),
    lambda x: x.sum(-1).where(~REAL, 0),
    lambda x: torch.where(REAL[..., None], 0, x),
    lambda x: F.cross_entropy(x.transpose(1, 2), IDS, reduction="none").sum(),
    lambda x: F.cross_entropy(x, torch.zeros(3, 5).long()),
    lambda x: x * torch.zeros(3, 4, 1, requires_grad=True),
    lambda x: x[:, 0] * (x == None),  # noqa: E711
    Cube.apply,
    partial(checkpoint, lambda x: x.tanh().softmax(1).square(), use_reentrant=False),
    lambda x: checkpoint(lambda x: x.tanh().exp(), x, use_reentrant=False).sum(),
    partial(checkpoint, lambda x: F.linear(x, WEIGHT).logsumexp(-1).square().mean(), use_reentrant=False),
    lambda x: checkpoint(lambda x: x.tanh() * REAL[..., None], x, use_reentrant=False) + x.sin(),
    lambda x: Cube.apply(F.cross_entropy(x.transpose(1, 2), IDS, reduction="none")),
    lambda x: F.cross_entropy(x.flatten(0, 1), LABELS.flatten().relu()),
]
LEAVING_AUTOGRAD = [
    lambda x: torch.cat([x.data, x.detach()]),
    lambda x: torch.tensor(x.tolist()),
    lambda x: pickle.loads(pickle.dumps(x)),
    copy.deepcopy,
    lambda x: torch.func.vmap(lambda factor: (x * factor).sum())(torch.ones(2)),
    lambda x: torch.func.grad(lambda factor: (x * factor).sum())(torch.ones(())),
    torch.inference_mode()(lambda x: x.tanh().sum()),
]
CHAINS = st.lists(st.sampled_from(KEEPING_ROWS + MIXING_ROWS), max_size=4)


def with_gaps():
    complete = torch.randn(3, 4, 5, generator=torch.Generator().manual_seed(0))
    gaps = Gaps(on_read=lambda: None)
    missing = ~REAL[..., None]
    return gaps.mark(complete.masked_fill(missing, 9), missing, complete.clone), complete, gaps


def outcome(operations, has_gaps):
    """The result, and its gradient for the real values."""
    leaf = torch.randn(3, 4, 5, generator=torch.Generator().manual_seed(0)).requires_grad_()
    missing = ~REAL[..., None]
    tensor = leaf.clone()
    if has_gaps:
        tensor = Gaps(on_read=lambda: None).mark(leaf + (9 - leaf.detach()) * missing, missing, leaf.clone)
    result = through(operations, tensor)
    values = result.tolist()
    if not result.requires_grad or result.is_leaf:
        return values, None
    upstream = torch.linspace(0.5, 1.5, result.numel()).view(result.shape)
    return values, torch.autograd.grad(result, leaf, upstream, allow_unused=True)[0]


def through(operations, tensor):
    torch.manual_seed(0)
    for operation in operations:
        tensor = operation(tensor)
    return tensor


@settings(max_examples=400)
@given(CHAINS, st.sampled_from(DISCARDING + READING + LEAVING_AUTOGRAD))
def test_any_chain_of_operations_gives_the_complete_tensors_result(operations, last):
    gapped, complete, _ = with_gaps()
    found, expected = (through([*operations, last], each).tolist() for each in (gapped, complete))
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@settings(max_examples=400)
@given(CHAINS, st.sampled_from(DISCARDING + READING))
def test_and_its_gradient(operations, last):
    found, expected = (outcome([*operations, last], has_gaps) for has_gaps in (True, False))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5, equal_nan=True)


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, upstream):
        return 2 * upstream


with warnings.catch_warnings(action="ignore"):  # that TorchScript is deprecated
    SCRIPTED = torch.jit.CompilationUnit(
        "def summed(x):\n    return (x * x).sum()\ndef halve(x):\n    return x.div_(2)\n"
    )

# No operation here saves a tensor of the script's, so that every program is one that torch allows.
STATEMENTS = [
    lambda x: x[:, :1],
    lambda x: x[:, 1:] if x.size(1) > 1 else x[:1],
    lambda x: x.transpose(1, 2).transpose(2, 1),
    lambda x: x.float(),
    lambda x: x.double(),
    lambda x: x.log_softmax(-1).clone(),
    lambda x: x.tanh() + 1,
    lambda x: x[:, :1] + x,
    lambda x: x - x[:, -1:],
    lambda x: x.clone() * x[:, [0]].clone(),
    lambda x: x - F.cross_entropy(x.transpose(1, 2), IDS[: len(x), : x.size(1)]),
    lambda x: x.detach(),
    torch.no_grad()(lambda x: x.tanh()),
    lambda x: x.div_(2),
    lambda x: x[:, 0].mul_(3)[:, None],
    lambda x: x.__setitem__((0, 0), 1) or x,
    lambda x: x.add_(x.sum()),
    Doubling.apply,
    SCRIPTED.halve,
]
READERS = [lambda x: x.sin().sum(), lambda x: Cube.apply(x).sum(), SCRIPTED.summed]


def run_program(statements, reader, first):
    """Each statement takes one of the tensors so far. All of them are read at the end, the latest first."""
    tensors = [first]
    for statement, index in statements:
        tensors.append(statement(tensors[index % len(tensors)]))
    return torch.stack([reader(each).float() for each in reversed(tensors)])


@settings(max_examples=600)
@given(st.lists(st.tuples(st.sampled_from(STATEMENTS), st.integers(0, 5)), max_size=6), st.sampled_from(READERS))
def test_views_and_writes_act_as_on_the_complete_tensor(statements, reader):
    found, expected = (outcome([partial(run_program, statements, reader)], has_gaps) for has_gaps in (True, False))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("detached", [torch.Tensor.detach, torch.no_grad()(torch.tanh)])
def test_a_tensor_without_a_graph_can_be_made_a_leaf(detached):
    gradients = []
    for hidden in with_gaps()[:2]:
        leaf = detached(hidden)
        leaf.requires_grad = True
        Cube.apply(leaf).sum().backward()
        gradients.append(leaf.grad)
    assert torch.equal(*gradients)


def detaches_in_place(x):
    doubled = x * 2
    doubled.detach_()
    return Cube.apply(doubled) + x


def accumulates(x):
    with torch.no_grad():
        total = x.tanh()
    total.add_(x)
    return Cube.apply(total)


def transposes_in_place(x):
    x.transpose_(0, 1)
    return Cube.apply(x) + SCRIPTED.summed(x)


def replaces_the_data(x):
    x.data = x.data.flip(0)
    return Cube.apply(x) + SCRIPTED.summed(x)


@pytest.mark.parametrize("change", [detaches_in_place, accumulates, transposes_in_place, replaces_the_data])
def test_a_custom_function_sees_a_change_of_the_graph_or_the_layout(change):
    found, expected = (outcome([change], has_gaps) for has_gaps in (True, False))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("last", DISCARDING)
def test_the_usual_losses_need_no_values_in_the_gaps(last):
    gapped, _, gaps = with_gaps()
    assert type(through([*KEEPING_ROWS, last], gapped)) is torch.Tensor
    assert not gaps.are_read


def test_torchscript_gets_the_complete_values_and_gradients_under_autocast():
    found = []
    for hidden in with_gaps()[:2]:
        weight = WEIGHT.clone().requires_grad_()
        with torch.autocast("cpu", torch.bfloat16):
            logits = F.linear(hidden, weight)
        loss = SCRIPTED.summed(logits.float())
        found.append((loss, *torch.autograd.grad(loss, weight)))
    (loss, gradient), (true_loss, true_gradient) = found
    assert loss == true_loss
    assert (gradient - true_gradient).norm() < 2**-8 * true_gradient.norm()  # the gaps' part is rounded by itself

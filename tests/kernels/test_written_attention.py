"""Attention that is written out, in the forms that scripts use, and forms that only look like it."""

import math

import pytest
import torch
import torch.nn.functional as F

from sweeper.kernels import written_attention
from sweeper.kernels.checks import distance

TOKENS = 6
BUFFER = torch.ones(TOKENS, TOKENS).tril()[None, None]


def future(offset=1):
    return torch.ones(TOKENS, TOKENS, dtype=torch.bool).triu(offset)


def with_methods(q, k, v):
    return (q @ k.transpose(-2, -1) / math.sqrt(8)).masked_fill(future(), -math.inf).softmax(-1) @ v


def with_functions(q, k, v):
    scores = torch.masked_fill(torch.matmul(q, k.mT) * 0.5 / 3, torch.ones(TOKENS, TOKENS).tril() == 0, float("-inf"))
    return torch.matmul(F.dropout(F.softmax(scores, dim=-1), 0.5, training=False), v).view(-1)


def with_a_buffer(q, k, v):
    return torch.nn.Softmax(-1)((q @ k.mT * 0.3).masked_fill(BUFFER == 0, -math.inf)) @ v


def sees_one_token_ahead(q, k, v):
    return (q @ k.mT).masked_fill(future(2), -math.inf).softmax(-1) @ v


def edits_its_mask(q, k, v):
    mask = future()
    mask[0, 3] = False
    return (q @ k.mT).masked_fill(mask, -math.inf).softmax(-1) @ v


def edits_the_source_of_its_mask(q, k, v):
    allowed = torch.ones(TOKENS, TOKENS).tril()
    allowed[0, 3] = 1
    return (q @ k.mT).masked_fill(allowed == 0, -math.inf).softmax(-1) @ v


def draws_its_mask(q, k, v):
    return (q @ k.mT).masked_fill(future() | (torch.rand(TOKENS, TOKENS) < 1e-9), -math.inf).softmax(-1) @ v


def reads_its_weights(q, k, v):
    weights = (q @ k.mT).masked_fill(future(), -math.inf).softmax(-1)
    return weights @ v + weights.square().sum()


def writes_its_query(q, k, v):
    q = q.detach() * 2
    weights = (q @ k.detach().mT).masked_fill(future(), -math.inf).softmax(-1)
    return weights @ v + q.zero_() + k.sum()


def over_the_queries(q, k, v):
    return (q @ k.mT).masked_fill(future(), -math.inf).softmax(-2) @ v


def fills_with_a_number(q, k, v):
    return (q @ k.mT).masked_fill(future(), -1.0).softmax(-1) @ v


def shares_one_key_head(q, k, v):
    return (q @ k[:, :1].mT).masked_fill(future(), -math.inf).softmax(-1) @ v


def rounds_down(q, k, v):
    return F.dropout((q @ k.mT).masked_fill(future(), -math.inf).softmax(-1, dtype=torch.float64), 0.0).to(v.dtype) @ v


FORMS = {
    with_methods: "causal",
    with_functions: "causal",
    with_a_buffer: "masked",
    sees_one_token_ahead: "masked",
    edits_the_source_of_its_mask: "masked",
    draws_its_mask: "masked",
    **dict.fromkeys([edits_its_mask, reads_its_weights, writes_its_query, over_the_queries]),
    **dict.fromkeys([fills_with_a_number, shares_one_key_head, rounds_down]),
}


def outcome(function, dtype):
    torch.manual_seed(0)
    heads = [torch.randn(2, 3, TOKENS, 8, dtype=dtype, requires_grad=True) for _ in range(3)]
    output = function(*heads)
    gradients = torch.autograd.grad(output.sin().sum(), heads, materialize_grads=True)
    return torch.cat([each.flatten() for each in (output, *gradients)]).detach()


@pytest.mark.parametrize("function", FORMS, ids=lambda function: function.__name__)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_it_is_fused_only_where_that_is_the_same(function, dtype):
    masks = []

    def backend(module, _):
        written_attention.fuse_attention(module)
        masks.extend(node.args[3] for node in module.graph.nodes if node.target is written_attention._attend)
        return module

    found = outcome(torch.compile(function, backend=backend, fullgraph=True), dtype)

    assert distance(found, outcome(function, dtype)) < 1e-5
    expected = None if FORMS[function] == "masked" and dtype is torch.float32 else FORMS[function]
    assert ["masked" if mask else "causal" for mask in masks] == [expected] * bool(expected)


@pytest.mark.slow
def test_inductor_takes_the_graph_under_autocast():
    compiled = torch.compile(with_a_buffer, backend=written_attention.compile_graph)
    with torch.autocast("cpu", torch.bfloat16), torch.profiler.profile() as profile:
        found = outcome(compiled, torch.float32)
    assert any("scaled_dot_product" in event.name for event in profile.events())
    assert distance(found, outcome(with_a_buffer, torch.float32)) < 0.02

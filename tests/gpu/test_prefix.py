"""Shared prefixes through flash attention, the memory-efficient kernel and CUDA graphs, against none."""

import numpy as np
import pytest
import torch
from jobs import adapted, bare, installed, winner

from sweeper.records import Example

SHAPE = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 256, "initializer_range": 0.02}


def step(seed, count, prompt_tokens):
    """A system prompt, one of two tools, and an exchange. One example comes twice."""
    random = np.random.default_rng(seed)
    prompt, *tools = (random.integers(10, 200, length) for length in (prompt_tokens, 40, 90))
    ends = [random.integers(10, 200, random.integers(1, 200)) for _ in range(count)]
    examples = [np.concatenate([prompt, tools[index % 2], end]) for index, end in enumerate(ends)]
    return [Example.all_labelled(ids) for ids in (*examples, examples[0])]


def gradients(dtype, window, **groups):
    torch.manual_seed(0)
    model = adapted(bare("mistral", **SHAPE, sliding_window=window), r=16).cuda().train()
    backend = "sdpa" if dtype == "fp16" else "flash"
    setup = {"precision": {"dtype": dtype}, "attention": {"backend": backend}, "fusion": {"triton": True}}
    applied = installed(model, winner(**setup, budget={"tokens": 8192}, **groups))
    for examples in (step(0, 4, 300), step(1, 7, 300), step(2, 3, 900), step(3, 4, 0), step(4, 4, 310)):
        applied.scaler.scale(applied.loss(examples, 2000).share).backward()
        yield torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])
        model.zero_grad()


@pytest.mark.parametrize("window", [None, 150])
@pytest.mark.parametrize(
    ("dtype", "graphs", "tolerance"),
    [
        pytest.param("bf16", "none", 0.02, marks=pytest.mark.ampere),
        pytest.param("bf16", "cuda", 0.02, marks=pytest.mark.ampere),
        pytest.param("fp32", "cuda", 1e-4, marks=pytest.mark.ampere),
        ("fp16", "none", 0.005),
        ("fp16", "cuda", 0.005),
    ],
)
def test_the_gradient_is_that_of_the_examples_apart(dtype, graphs, tolerance, window):
    shared = gradients(dtype, window, prefix={"mode": "shared"}, graphs={"kind": graphs})
    for found, expected in zip(list(shared), list(gradients(dtype, window)), strict=True):
        assert (found - expected).norm() < tolerance * expected.norm()

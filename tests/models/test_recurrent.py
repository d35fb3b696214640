"""Packing for linear attention, and how fla's kernels are called."""

import pytest
import torch
from lab import row

from sweeper.kernels import fla
from sweeper.kernels.checks import KernelChecks
from sweeper.kernels.varlen import BOUNDS, Bounds
from sweeper.models import recurrent


def test_flas_kernels_are_not_tuned_on_the_probe(lab, monkeypatch):
    monkeypatch.setattr(fla, "_load", lambda kernel: pytest.fail(f"{kernel} ran"))
    training, steps = lab.build("model=qwen3.5", "batching=packed", "kernels=fla")
    with pytest.raises(pytest.fail.Exception, match="causal_conv1d ran"):
        training.backward([steps.later])


def test_fla_gets_a_padded_batch_as_one_row_with_the_same_bounds_in_every_layer(monkeypatch):
    calls = []

    def kernel(query, key, value, *_, cu_seqlens, cu_seqlens_cpu, **__):
        calls.append((value.shape[:2], cu_seqlens, cu_seqlens_cpu))
        return [value * 2]

    monkeypatch.setattr(fla, "_load", lambda _: kernel)
    x, gate = torch.randn(3, 5, 2, 4), torch.randn(3, 5, 2)
    for inferring in (True, False, False):
        with torch.inference_mode(inferring):
            assert torch.equal(recurrent._delta_rule(None, KernelChecks(), x, x, x, g=gate, beta=gate)[0], x * 2)
    _, (shape, *first), (_, *second) = calls
    assert not any(offsets.is_inference() for offsets in first)
    assert shape == (1, 15)
    assert [offsets.tolist() for offsets in first] == [[0, 5, 10, 15]] * 2
    assert list(map(id, first)) == list(map(id, second))


def test_state_that_crosses_packed_examples_is_found(lab, monkeypatch):
    monkeypatch.setattr(recurrent, "_bounds", lambda *_: None)
    cell = row(lab.sweep("model=qwen3.5", "batching=packed"))
    assert (cell.status, "packed examples leak" in cell.reason) == ("unsupported", True)


def test_flas_convolution_gets_its_gradient_contiguous(monkeypatch):
    """tests/checks/fla_kernels.py runs the real kernel."""

    class Copy(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.contiguous())
        backward = staticmethod(lambda ctx, gradient: gradient.as_strided(gradient.shape, (30, 5, 1)))

    monkeypatch.setattr(fla, "_load", lambda _: lambda x, *_, **__: [Copy.apply(x)])
    x, upstream = torch.randn(1, 5, 6, requires_grad=True), torch.randn(1, 5, 6)
    recurrent._convolution(None, KernelChecks(), x, torch.ones(5, 4), **{BOUNDS: Bounds([6], x.device)}).backward(
        upstream
    )
    assert torch.equal(x.grad, upstream)

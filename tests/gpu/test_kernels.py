"""Every kernel against its plain form in fp32: the output, and the gradient of each input."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from sweeper.cell.sketch import checksum, sketch
from sweeper.kernels import cross_entropy, cudnn, lora, noise, varlen
from sweeper.kernels.checks import relative_error

BF16_ERROR = 0.01
GPU = torch.device("cuda")


def randn(*shape, std=1.0):
    return (std * torch.randn(*shape, device=GPU)).bfloat16()


def attention_error(kernel, lengths, window=None, cap=None, size=64):
    call = varlen.Call(varlen.Bounds(lengths, GPU), 0.11, window, cap, 0.0)
    inputs = [randn(sum(lengths), heads, size) for heads in (8, 2, 2)]
    return relative_error(partial(kernel, call), partial(varlen.plain, call), inputs)


@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.ampere
def test_flash_attention(window):
    assert attention_error(varlen.flash, [700, 129, 64, 1], window) < BF16_ERROR


@pytest.mark.parametrize("lengths", [[2600, 2049, 300, 7], [2112], [2048, 2048], [900, 30]])
@pytest.mark.parametrize("size", [32, 64])  # on Hopper, short sequences go to flash, and to our kernel
@pytest.mark.ampere
def test_cudnn_attention(lengths, size):
    assert attention_error(cudnn.attend, lengths, size=size) < BF16_ERROR


@pytest.mark.parametrize("package", ["flash_attn", "flash_attn_interface"])
def test_the_flash_attention_packages(package):
    pytest.importorskip(package)
    assert attention_error(partial(varlen.flash_package, package), [700, 129], 100, 5.0) < BF16_ERROR


@pytest.mark.ampere
def test_attention_across_a_bound_would_be_seen():
    def leaky(call, *qkv):
        return varlen.flash(varlen.Call(varlen.Bounds([829], GPU), call.scale, None, None, 0.0), *qkv)

    assert attention_error(leaky, [700, 129]) > 10 * BF16_ERROR


@pytest.mark.parametrize("window", [None, 100])
def test_fp32_attention_with_bounds_on_the_device_and_empty_sequences(window):
    def kernel(call, *qkv):
        offsets = torch.tensor([0, 700, 829, 830, 830, 830], dtype=torch.int32, device=GPU)
        bounds = varlen.DeviceBounds(offsets, 768, 830)
        return varlen.efficient(replace(call, bounds=bounds), *(x.float() for x in qkv))

    call = varlen.Call(varlen.Bounds([700, 129, 1], GPU), 0.11, window, None, 0.0)
    inputs = [randn(830, heads, 64).float() for heads in (8, 2, 2)]
    assert relative_error(partial(kernel, call), partial(varlen.plain, call), inputs) < 1e-5


@pytest.mark.parametrize("rate", [0.0, 0.2])
@pytest.mark.parametrize("widths", [[384], [512, 128, 128]])
def test_fused_lora(widths, rate):
    frozen = [(randn(width, 256, std=0.05), randn(width)) for width in widths]

    def run(function, x, *adapters):
        layers = zip(frozen, adapters[::2], adapters[1::2], strict=True)
        tensors = [tensor.to(x.dtype) for (weight, bias), down, up in layers for tensor in (weight, bias, down, up)]
        return torch.cat(function(x, lora.Projection(2.0, rate), *tensors), 1)

    inputs = [randn(999, 256), *(each for width in widths for each in (randn(16, 256, std=0.1), randn(width, 16)))]
    assert relative_error(partial(run, lora.Fused.apply), partial(run, lora.plain), inputs) < BF16_ERROR


@pytest.mark.parametrize("kind", ["chunked", "fused", "liger"])
def test_cross_entropy(kind):
    targets, per_token = torch.randint(5000, (700,), device=GPU), cross_entropy.plain
    if kind == "liger":
        liger = pytest.importorskip("liger_kernel.transformers")
        per_token = liger.LigerCrossEntropyLoss(reduction="none", loss_dtype=torch.float32, in_place=True)

    def kernel(hidden, weight):
        arguments = lambda rows: rows @ weight.T, hidden, targets, 256
        if kind == "chunked":
            return cross_entropy.chunked(*arguments).sum()
        return cross_entropy.fused(*arguments, [weight], per_token)[0]

    def plain(hidden, weight):
        return cross_entropy.plain(hidden @ weight.T, targets).sum()

    assert relative_error(kernel, plain, [randn(700, 128), randn(5000, 128, std=0.1)]) < BF16_ERROR


def test_seeded_noise_sketches_and_checksums_are_the_same_as_on_a_cpu():
    cpu = torch.device("cpu")
    on_cpu, on_gpu = (noise.normal("w", torch.Size((700, 900)), 0.02, device) for device in (cpu, GPU))
    assert torch.equal(on_cpu, on_gpu.cpu())
    assert checksum({"w": on_cpu}, cpu) == checksum({"w": on_gpu}, GPU)
    assert sketch("w", on_gpu) == pytest.approx(sketch("w", on_cpu))

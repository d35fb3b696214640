"""Compiles each Triton kernel for a card, as our own code launches it at the extremes of its sizes.

Usage: python -m cross_compile CAPABILITY. It prints each launch's shared memory in bytes, as JSON.
"""

import json
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction

from sweeper.kernels.frozen import KEPT, Kept
from sweeper.kernels.triton import attention, cross_entropy, decoding, dequantising, dropout, experts, mlp, norm, rope
from sweeper.kernels.varlen import Bounds

MODULES = attention, cross_entropy, decoding, dequantising, dropout, experts, mlp, norm, rope
TOKENS = 32


def leaves(dtype, *shapes):
    return [torch.zeros(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def backward(*outputs):
    torch.autograd.backward(outputs, [torch.zeros_like(output) for output in outputs])


def launch_all(dtype, largest):
    """Shared memory grows with each size, so the smallest only have to compile."""
    width, heads, head_size = (16_384, 128, 256) if largest else (24, 1, 16)
    backward(*norm.Fused.apply(*leaves(dtype, (TOKENS, width), (TOKENS, width), (width,)), norm.Norm(1e-6)))
    x, weight = leaves(dtype, (TOKENS, heads, head_size), (head_size,))
    backward(rope.Fused.apply(x, *torch.zeros(2, TOKENS, head_size), weight, norm.Norm(1e-6)))

    logits, targets = torch.zeros(TOKENS, 262_144 if largest else 7, dtype=dtype), torch.zeros(TOKENS).long()
    backward(cross_entropy.per_token(logits.requires_grad_(), targets))
    cross_entropy.token_metrics(logits, targets)

    projection, rank = dropout.HashedProjection(1.0, 0.1), dropout.LARGEST_RANK if largest else 1
    adapters = 3 if largest else 1
    x, down = torch.zeros(TOKENS, 4096, dtype=dtype), torch.zeros(adapters * rank, 4096, dtype=dtype)
    drawn = projection.draw(x, adapters)
    projection.backward(x, down, drawn, projection.forward(x, down, drawn))

    largest_ranks = [mlp.LARGEST_RANK, mlp.MIDDLE_RANK] if CAPABILITY < 80 else [mlp.LARGEST_RANK]
    for rank in largest_ranks if largest else [1]:
        tensors = []
        for out, into in ((1024, 256), (1024, 256), (256, 1024)):
            tensors += [torch.zeros(out, into, dtype=dtype), None, *leaves(dtype, (rank, into), (out, rank))]
        with mock.patch.object(projection, "outer", lambda upstream, x: upstream.T @ x):  # its fp32 output needs a GPU
            backward(mlp.fused(*leaves(dtype, (TOKENS, 256)), projection, *tensors, gelu=largest))

    size = 4096 if largest else 64
    inner = SimpleNamespace(code=torch.zeros(256), absmax=torch.zeros(1), blocksize=256)
    state = SimpleNamespace(shape=torch.Size([2, size]), blocksize=size, dtype=dtype, nested=True, state2=inner)
    state.code, state.absmax, state.offset = torch.zeros(16), torch.zeros(2).byte(), torch.zeros(())
    for kept in (None, Kept()):
        setattr(state, KEPT, kept)
        dequantising.Fused(torch.zeros(size, 1).byte(), state).dense()

    rank = decoding.LARGEST_RANK if largest else 1
    adapter = torch.zeros(rank, 4096), torch.zeros(64, rank)
    decoding.linear(x, 1.0, torch.zeros(64, 4096, dtype=dtype), torch.zeros(64, dtype=dtype), *adapter)
    for size in (128, head_size):
        query, key = (torch.zeros(2, count, size, dtype=dtype) for count in (32 if largest else 1, 1))
        cache = torch.zeros(2, 2, 1, 128, size, dtype=dtype)
        decoding.attention([query, key, key], *cache, torch.zeros(2).long(), 1.0, None)

    count = 16 if largest else 1
    rows, shares = leaves(dtype, (TOKENS * count, 2 * width), (TOKENS, count))
    backward(experts._Swiglu.apply(rows, shares, torch.arange(TOKENS * count)))
    experts._summed(rows, torch.zeros(TOKENS, count).long())

    if dtype is not torch.float32 and CAPABILITY >= 80:  # it is refused before Ampere, and has no fp32 form
        size, group = (128, 16) if largest else (64, 1)
        call = SimpleNamespace(bounds=Bounds([TOKENS], torch.device("cpu")), scale=1.0)
        qkv = leaves(dtype, (TOKENS, 2 * group, size), (TOKENS, 2, size), (TOKENS, 2, size))
        backward(attention.Fused.apply(call, *qkv))


def main():
    shared_bytes, own_run = {}, JITFunction.run

    def compile_only(kernel, *args, grid, warmup, **keywords):
        compiled = own_run(kernel, *args, grid=grid, warmup=True, **keywords)
        name = f"{kernel.fn.__module__}.{kernel.__name__} in {dtype}, {'largest' if largest else 'smallest'}"
        shared_bytes[name] = max(compiled.metadata.shared, shared_bytes.get(name, 0))
        launched.add(kernel.fn)

    launched = set()
    driver = mock.Mock(get_current_target=lambda: GPUTarget("cuda", CAPABILITY, 32), get_current_device=lambda: 0)
    triton.runtime.driver.set_active(driver)
    usual = torch.bfloat16 if CAPABILITY >= 80 else torch.float16
    card = mock.patch("sweeper.kernels.card.is_before_ampere", return_value=CAPABILITY < 80)
    with card, mock.patch.object(JITFunction, "run", compile_only):
        for dtype, largest in ((usual, True), (usual, False), (torch.float32, True)):
            launch_all(dtype, largest)

    for module in MODULES[CAPABILITY < 80 :]:
        source = open(module.__file__).read()  # noqa: PTH123, SIM115
        kernels = (each for each in vars(module).values() if isinstance(each, JITFunction))
        missed = [each for each in kernels if f"{each.__name__}[" in source and each.fn not in launched]
        assert not missed, missed
    print(json.dumps(shared_bytes, indent=1))


if __name__ == "__main__":
    CAPABILITY = int(sys.argv[1])
    main()

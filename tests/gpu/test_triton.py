"""Our Triton kernels against their plain forms. With TRITON_INTERPRET=1 they run on a CPU, small and in fp32."""

from dataclasses import replace
from functools import partial
from itertools import chain

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from sweeper.errors import Unsupported
from sweeper.kernels import card, cross_entropy, cudnn, lora, short_attention, varlen
from sweeper.kernels.checks import distance, relative_error
from sweeper.kernels.frozen import KEPT, Kept

pytest.importorskip("triton")
from sweeper.kernels.triton import attention, decoding, dequantising, experts, mlp, norm, rope
from sweeper.kernels.triton import cross_entropy as triton_cross_entropy
from sweeper.kernels.triton.dropout import HashedProjection

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
NARROW = {torch.float16: 0.002} if ON_GPU and card.of().before_ampere else {torch.bfloat16: 0.012}
LIMITS = {torch.float32: 1e-5} | (NARROW if ON_GPU else {})
# Sizes that fill no tile. On a GPU they also cross the span of one program.
TOKENS, WIDTH = (1100, 600) if ON_GPU else (37, 40)
NORM = norm.Norm(eps=0.01, offset=0.5)


@pytest.fixture(params=LIMITS, ids=str)
def dtype(request):
    torch.manual_seed(0)
    return request.param


def randn(dtype, *shape, std=1.0):
    return (std * torch.randn(*shape, device=DEVICE)).to(dtype)


def assert_matches(kernel, plain, inputs):
    assert relative_error(kernel, plain, inputs) < LIMITS[inputs[0].dtype]


def lora_layers(dtype, shapes, rank):
    """A function that runs a kernel on layers of these shapes, and the adapters that it takes."""
    frozen = [randn(dtype, *shape, std=0.3 * shape[1] ** -0.5) for shape in shapes]
    downs = [randn(dtype, rank, shape[1], std=shape[1] ** -0.5) for shape in shapes]
    ups = [randn(dtype, shape[0], rank, std=rank**-0.5) for shape in shapes]

    def run(function, projection, x, *adapters):
        layers = zip(frozen, adapters[: len(shapes)], adapters[len(shapes) :], strict=True)
        output = function(x, projection, *chain(*((weight.to(x.dtype), None, a, b) for weight, a, b in layers)))
        return torch.cat(output, 1) if isinstance(output, tuple) else output

    return run, [*downs, *ups]


@pytest.mark.parametrize(("count", "rank"), [(1, 32), (3, 6), (2, 128), (2, 256)])
def test_lora_under_dropout(dtype, count, rank):
    run, adapters = lora_layers(dtype, [(24, WIDTH)] * count, rank)
    kernel, plain = (partial(run, each, HashedProjection(0.7, 0.3)) for each in (lora.Fused.apply, lora.plain))
    assert_matches(kernel, plain, [randn(dtype, TOKENS, WIDTH), *adapters])


@pytest.mark.parametrize(("rate", "rank"), [(0.0, 32), (0.3, 6), (0.05, mlp.LARGEST_RANK)])
@pytest.mark.parametrize("gelu", [False, True])
def test_the_mlp(dtype, rate, rank, gelu):
    run, adapters = lora_layers(dtype, [(WIDTH, 48), (WIDTH, 48), (48, WIDTH)], rank)
    kernel, plain = (
        partial(run, partial(each, gelu=gelu), HashedProjection(0.7, rate)) for each in (mlp.fused, mlp.plain)
    )
    assert_matches(kernel, plain, [randn(dtype, TOKENS, 48), *adapters])


def test_a_recomputed_mlp_draws_the_same_masks(dtype):
    run, adapters = lora_layers(dtype, [(WIDTH, 48), (WIDTH, 48), (48, WIDTH)], 6)
    kernel, plain = (partial(run, each, HashedProjection(0.7, 0.3)) for each in (mlp.fused, mlp.plain))
    assert_matches(partial(checkpoint, kernel, use_reentrant=False), plain, [randn(dtype, TOKENS, 48), *adapters])


def test_a_recomputed_mlp_leaves_out_its_down_matrix(dtype):
    run, adapters = lora_layers(dtype, [(WIDTH, 48), (WIDTH, 48), (48, WIDTH)], 6)
    kernel, x = partial(run, mlp.fused, HashedProjection(0.7)), randn(dtype, TOKENS, 48).requires_grad_()

    def accumulated_matmuls(function):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            function(x, *adapters).sum().backward()
        return sum(event.name == "aten::addmm_" for event in profile.events())

    assert accumulated_matmuls(partial(checkpoint, kernel, use_reentrant=False)) == accumulated_matmuls(kernel) == 3


@pytest.mark.parametrize("rate", [0.05, 0.5])
def test_masks_have_their_rate_and_are_independent(rate):
    torch.manual_seed(0)
    projection, x = HashedProjection(1.0, rate), torch.empty(1024, 1024, device=DEVICE)
    masks = torch.cat([projection.masks(x, projection.draw(x, 2)) for _ in range(2)])
    scores = (masks.double() - (1 - rate)) / (rate * (1 - rate)) ** 0.5  # of mean 0 and variance 1, if the rate holds
    one = scores[0]
    products = [
        *scores,
        one * scores[1],  # another adapter
        one * scores[2],  # another call
        one[1:] * one[:-1],
        one[:, 1:] * one[:, :-1],
        one[::2, ::2] * one[1::2, ::2] * one[::2, 1::2] * one[1::2, 1::2],  # the keys of these four cancel
    ]
    assert max(abs(each.mean()) * each.numel() ** 0.5 for each in products) < 4.5
    assert [float(one.mean(dim).std() * 32) for dim in (0, 1)] == pytest.approx([1, 1], abs=0.1)
    assert projection.scale == 1 / (1 - rate)


@pytest.mark.parametrize("branches", [0, 1])
def test_the_norm(dtype, branches):
    weight = randn(dtype, WIDTH)

    def run(function, residual, branch=None):
        return torch.cat(function(residual, branch, weight.to(residual.dtype), NORM))

    inputs = [randn(dtype, 2, 9, WIDTH, std=0.2) for _ in range(1 + branches)]
    assert_matches(partial(run, norm.Fused.apply), partial(run, norm.plain), inputs)


def test_the_norms_give_trainable_weights_their_gradients(dtype):
    def of_stream(function, x, weight):
        return torch.cat(function(x, None, weight, NORM))

    def of_heads(function, x, weight):
        return function(x, *(table.to(x.dtype) for table in tables), weight, NORM)

    tables = randn(dtype, 5, 24), randn(dtype, 5, 24)
    for run, kernel, shape in ((of_stream, norm, (2, 19, WIDTH)), (of_heads, rope, (10, 35, 24))):
        inputs = [randn(dtype, *shape, std=0.2), randn(dtype, shape[-1])]
        assert_matches(partial(run, kernel.Fused.apply), partial(run, kernel.plain), inputs)


@pytest.mark.parametrize(("heads", "size", "normed"), [(20, 128, True), (3, 24, True), (2, 24, False)])
def test_rope(dtype, heads, size, normed):
    cos, sin, weight = randn(dtype, 5, size), randn(dtype, 5, size), randn(dtype, size)

    def run(function, x):
        return function(x, cos.to(x.dtype), sin.to(x.dtype), weight.to(x.dtype) if normed else None, NORM)

    assert_matches(partial(run, rope.Fused.apply), partial(run, rope.plain), [randn(dtype, 10, heads, size, std=0.2)])


@pytest.mark.parametrize("vocabulary", [77, 20_001])
def test_cross_entropy_and_token_metrics(dtype, vocabulary):
    logits, targets = randn(dtype, 6, vocabulary, std=3), torch.randint(1, vocabulary - 1, (6,), device=DEVICE)
    logits[range(3), targets[:3]] = logits[0, 0] = logits[1, -1] = 20  # tied with an earlier token, and a later one
    entropy, correct = triton_cross_entropy.token_metrics(logits, targets)
    torch.testing.assert_close(entropy, cross_entropy.token_metrics(logits.float(), targets)[0], rtol=1e-4, atol=1e-4)
    assert correct.tolist() == [0, 1, 1, 0, 0, 0]
    plain = partial(cross_entropy.plain, targets=targets)
    assert_matches(lambda logits: triton_cross_entropy.per_token(logits.clone(), targets), plain, [logits])


def test_logits_that_autograd_still_needs_are_not_overwritten_in_silence():
    logits = torch.randn(2, 77, device=DEVICE, requires_grad=True).tanh()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        triton_cross_entropy.per_token(logits, torch.tensor([1, 2], device=DEVICE)).sum().backward()


@pytest.mark.parametrize("rank", [0, 4])
def test_experts(dtype, rank):
    tokens, count, shapes = TOKENS // 3, 6, [(48, 32), (32, 24)]
    chosen = torch.rand(tokens, count - 1, device=DEVICE).topk(2).indices
    chosen += chosen >= 2  # which leaves one expert without a token
    weights = [randn(dtype, count, *shape, std=0.2) for shape in shapes]
    lows = [randn(dtype, count, *each, std=0.2) for out, size in shapes for each in ((rank, size), (out, rank))]

    def run(function, x, shares, first, second, *lows):
        return function(x, chosen, shares, experts.Matrices(first, *lows[:2]), experts.Matrices(second, *lows[2:]))

    inputs = [randn(dtype, tokens, 32), randn(dtype, tokens, 2), *weights, *lows * bool(rank)]
    assert_matches(partial(run, experts.fused), partial(run, experts.plain), inputs)


@pytest.mark.parametrize(("heads", "key_heads", "size"), [(4, 1, 128), (6, 2, 64), (2, 2, 64)])
@pytest.mark.parametrize("way", ["alone", "in a graph", "beside cuDNN"])
def test_attention_within_short_sequences(heads, key_heads, size, way, monkeypatch):
    monkeypatch.setattr(cudnn, "_kernel_for_short", lambda *_: attention)
    lengths = [TOKENS, 1, 70, 3, 29]
    call = varlen.Call(varlen.Bounds(lengths, DEVICE), 0.11, None, None, 0.0)
    torch.manual_seed(0)
    inputs = [randn(list(LIMITS)[-1], sum(lengths), count, size) for count in (heads, key_heads, key_heads)]
    with_empty_ones = varlen.DeviceBounds(varlen.Bounds([*lengths, 0, 0], DEVICE).offsets, TOKENS, sum(lengths))
    kernels = {"alone": partial(short_attention.attend, call), "beside cuDNN": partial(cudnn._LongByCudnn.apply, call)}
    kernels["in a graph"] = partial(short_attention.attend, replace(call, bounds=with_empty_ones))
    assert_matches(kernels[way], partial(varlen.plain, call), inputs)


@pytest.mark.parametrize(("queries", "keys"), [(9, 12), (12, 12)])
def test_attention_refuses_tokens_outside_its_bounds(queries, keys):
    call = varlen.Call(varlen.Bounds([5, 4], DEVICE), 0.11, None, None, 0.0)
    with pytest.raises(Unsupported, match="other tokens"):
        short_attention.attend(call, *(randn(torch.float32, count, 2, 64) for count in (queries, keys, keys)))


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize(("shape", "block"), [((TOKENS, 192), 64), ((8, 512), 256), ((3, 50), 64)])
def test_dequantising_gives_the_bits_of_bitsandbytes(dtype, shape, block, kind, nested):
    functional = pytest.importorskip("bitsandbytes.functional")
    settings = {"blocksize": block, "quant_type": kind, "compress_statistics": nested}
    packed, state = functional.quantize_4bit(randn(dtype, *shape), **settings)
    tolerance = 0 if kind == "nf4" else 1e-6 + torch.finfo(dtype).eps  # its kernel for fp4 has a table of its own
    expected = functional.dequantize_4bit(packed, state)
    torch.testing.assert_close(dequantising.Fused(packed, state).dense(), expected, rtol=tolerance, atol=0)


@pytest.mark.parametrize("written", ["packed", "absmax", None])
def test_a_kept_matrix_follows_any_write_to_its_source(dtype, written):
    functional = pytest.importorskip("bitsandbytes.functional")
    packed, state = functional.quantize_4bit(randn(dtype, TOKENS, 192), quant_type="nf4", compress_statistics=True)
    setattr(state, KEPT, Kept())
    weight = dequantising.Fused(packed, state)
    first = weight.dense()
    first[0, 0] = 7  # which stays only if that part is not written again
    if written:
        {"packed": packed, "absmax": state.absmax}[written].data.view(-1)[1] ^= 16
    expected = functional.dequantize_4bit(packed, state)
    expected[0, 0] = expected[0, 0] if written else 7
    assert weight.dense() is first is weight.for_backward()
    assert torch.equal(first, expected)


@pytest.mark.parametrize("places", [[3, 7], [-1], [16_387, 16_391, 16_395, 16_399]])
def test_a_kept_matrix_sees_the_top_bits_of_several_words_in_any_part(dtype, places):
    functional = pytest.importorskip("bitsandbytes.functional")
    packed, state = functional.quantize_4bit(randn(dtype, 181, 192), quant_type="nf4")
    setattr(state, KEPT, Kept())
    weight = dequantising.Fused(packed, state)
    weight.dense()
    packed.data.view(-1)[places] ^= 128
    assert torch.equal(weight.dense(), functional.dequantize_4bit(packed, state))


@pytest.mark.parametrize(("rows", "rank", "has_bias"), [(1, 1, True), (37, 16, False), (32, 24, True)])
def test_a_lora_layer_in_decoding(dtype, rows, rank, has_bias):
    x, weight = randn(dtype, rows, WIDTH), randn(dtype, 70, WIDTH, std=WIDTH**-0.5)
    bias = randn(dtype, 70) if has_bias else None
    down, up = randn(torch.float32, rank, WIDTH, std=WIDTH**-0.5), randn(torch.float32, 70, rank)
    (expected,) = lora.plain(
        x.float(), lora.Projection(0.7), weight.float(), bias.float() if has_bias else None, down, up
    )
    assert distance(decoding.linear(x, 0.7, weight, bias, down, up).float(), expected) < LIMITS[dtype]


@pytest.mark.parametrize(("group", "size", "window"), [(1, 16, None), (3, 24, 5), (2, 128, None), (2, 16, 1)])
def test_attention_in_decoding(dtype, group, size, window):
    positions = torch.tensor([0, 1, 70, 129], device=DEVICE)
    query, key, value = (randn(dtype, 4, heads, size) for heads in (2 * group, 2, 2))
    cache = randn(dtype, 2, 4, 2, 130, size)
    for row, position in enumerate(positions):
        cache[:, row, :, position:] = torch.nan
    expected_cache = cache.clone()

    found = decoding.attention([query, key, value], *cache, positions, 0.3, window)

    for row, position in enumerate(positions.tolist()):
        expected_cache[:, row, :, position] = torch.stack([key[row], value[row]])
        first = max(0, position + 1 - window) if window else 0
        keys, values = expected_cache[:, row, :, first : position + 1].float()
        expected = (0.3 * query[row].float().view(2, group, size) @ keys.mT).softmax(-1) @ values
        assert distance(found[row].float(), expected.flatten(0, 1)) < LIMITS[dtype]
    torch.testing.assert_close(cache, expected_cache, rtol=0, atol=0, equal_nan=True)

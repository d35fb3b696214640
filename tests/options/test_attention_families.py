"""Attention on families whose windows, masks or heads differ from Llama's."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from model_types import tiny_model, under

from sweeper.config import DeviceKind, Machine, ModelFacts, Workload
from sweeper.errors import Unsupported
from sweeper.kernels import card, cudnn, short_attention, varlen
from sweeper.models import attention
from sweeper.models.masks import Window
from sweeper.models.structure import fits_flash
from sweeper.options.attention import Attention, Backend
from sweeper.options.base import Context
from sweeper.options.batching import Batching, LayoutKind
from sweeper.options.precision import Dtype, Precision
from sweeper.options.setup import Setup

PACKED = Setup(Precision(Dtype.fp16), batching=Batching(LayoutKind.packed))
GPU = Context(PACKED, Workload(), ModelFacts(""), Machine(DeviceKind.cuda))


@pytest.mark.parametrize(
    ("name", "windows"), [("phimoe", [24, 24]), ("qwen2_moe", [24, None]), ("mistral", [24, 24]), ("llama", [None] * 2)]
)
def test_the_window_is_that_of_the_models_own_mask(name, windows):
    applied = under(tiny_model(name), "sdpa", "packed")
    assert list(applied.keywords[attention.VARLEN].windows.values()) == list(map(Window, windows))


def test_a_model_that_sees_both_ways_is_packed_so():
    applied = under(tiny_model("llama", is_causal=False), "sdpa", "packed")
    assert set(applied.keywords[attention.VARLEN].windows.values()) == {Window(None, causal=False)}


def test_a_window_far_longer_than_the_probe_is_found():
    applied = under(tiny_model("phimoe", sliding_window=131_072), "sdpa", "packed")
    assert set(applied.keywords[attention.VARLEN].windows.values()) == {Window(131_072)}


@pytest.mark.parametrize(("name", "changes"), [("doge", {}), ("llama4_text", {"attention_chunk_size": 8192})])
def test_any_other_mask_is_refused_without_a_reference(name, changes):
    model = tiny_model(name, **changes)
    with pytest.raises(Unsupported, match="not causal, whole or a sliding window"):
        under(model, "sdpa", "packed")
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("size", [8, 512])  # above 256, transformers repeats grouped heads itself
def test_without_flash_keys_and_values_are_repeated_once(monkeypatch, size):
    model, ids = tiny_model("gemma4_text", head_dim=size, global_head_dim=size), torch.arange(3, 20)[None]
    expected, sdpa, heads = model(ids).logits, torch.nn.functional.scaled_dot_product_attention, set()

    def spy(*qkv, **options):
        heads.add(tuple(tensor.shape[1] for tensor in qkv))
        return sdpa(*qkv, **options)

    monkeypatch.setattr(attention, "lacks_flash", lambda *_: True)
    under(model, "sdpa", "padded")
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    torch.testing.assert_close(model(ids).logits, expected)
    assert heads == {(4, 4, 4)}


@pytest.mark.parametrize(
    ("capability", "dtype", "lacks"),
    [((7, 5), torch.half, True), ((8, 0), torch.half, False), ((9, 0), torch.float, True)],
)
def test_flash_needs_ampere_and_16_bits(monkeypatch, capability, dtype, lacks):
    monkeypatch.setattr(card, "of", lambda _: card.Card("a card", capability, 0, has_fp8=False))
    assert attention.lacks_flash(torch.device("cuda"), dtype) is lacks


@pytest.mark.parametrize(
    ("name", "changes", "fits"),
    [
        ("llama", {"head_dim": 256}, True),
        ("llama", {"head_dim": 12}, False),
        ("deepseek_v3", {}, False),
        ("gemma4_text", {"global_head_dim": 512}, False),
    ],
)
def test_which_heads_flash_takes(name, changes, fits):
    assert fits_flash(tiny_model(name, **changes)) is fits


@pytest.mark.parametrize(
    ("context", "words"),
    [
        (replace(GPU, machine=Machine(DeviceKind.cuda, before_ampere=True)), "needs an Ampere GPU"),
        (replace(GPU, model=ModelFacts("", takes_flash=False)), "keys and values of one size"),
    ],
)
def test_where_flash_cannot_run_auto_is_sdpa_and_flash_is_unsupported(context, words):
    assert (Attention().resolve(GPU).backend, Attention().resolve(context).backend) == (Backend.flash, Backend.sdpa)
    for backend in (Backend.flash, Backend.cudnn, Backend.triton):
        with pytest.raises(Unsupported, match=words):
            Attention(backend).require_support(context)


def test_cudnn_is_refused_before_its_cell_starts_if_every_example_is_short():
    Attention(Backend.cudnn).require_support(replace(GPU, longest=varlen.CUDNN_SHORTEST))
    with pytest.raises(Unsupported, match="the longest has 380; try attention=triton"):
        Attention(Backend.cudnn).require_support(replace(GPU, longest=380))


@pytest.mark.parametrize(
    ("size", "change"), [(64, {"window": 9}), (64, {"cap": 30.0}), (64, {"dropout": 0.1}), (96, {})]
)
def test_our_attention_refuses_what_it_would_ignore(size, change):
    heads = torch.zeros(5, 2, size)
    call = replace(varlen.Call(varlen.Bounds([5], heads.device), 1.0, None, None, 0.0), **change)
    with pytest.raises(Unsupported, match="triton attention"):
        short_attention.attend(call, heads, heads, heads)


def test_cudnn_is_not_deterministic():
    Attention(Backend.cudnn).require_support(GPU)
    with pytest.raises(Unsupported, match="not deterministic"):
        Attention(Backend.cudnn).require_support(replace(GPU, setup=replace(PACKED, deterministic=True)))


@pytest.mark.parametrize("kernel", ["flash", "cudnn"])
@pytest.mark.parametrize(("cap", "words"), [(None, "torch has no {} attention"), (30.0, "no soft cap")])
def test_no_private_operator_is_called_before_torch_agrees(monkeypatch, kernel, cap, words):
    """torch refuses both kernels on a CPU, as it does on an old card."""
    for module in (varlen, cudnn):
        monkeypatch.setattr(module, "aten", SimpleNamespace())
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a CPU")
    heads = torch.zeros(varlen.CUDNN_SHORTEST, 2, 8, dtype=torch.bfloat16)
    call = varlen.Call(varlen.Bounds([len(heads)], heads.device), 1.0, None, cap, 0.0)
    with pytest.raises(Unsupported, match=words.format(kernel)):
        attention.KERNELS[kernel](call, heads, heads, heads)

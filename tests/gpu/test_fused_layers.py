"""`fusion=triton` on whole models, in fp32. With TRITON_INTERPRET=1 it runs on a CPU."""

from collections import Counter
from contextlib import nullcontext
from copy import deepcopy
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from jobs import adapted, bare, in_4_bits, winner

from sweeper.kernels.checks import distance
from sweeper.options.generation import probe, sampling
from sweeper.options.generation.decoder import Decoder
from sweeper.records import Example
from sweeper.shadow.room import FusedWidths
from sweeper.workloads.applied import AppliedSetup
from sweeper.workloads.causal_lm import CausalLM
from sweeper.workloads.model import facts_of

pytest.importorskip("triton")
from sweeper.kernels.triton import decoding, dequantising
from sweeper.models.fused_layers import PARTS, Attention, Experts, Layer, Mlp, RmsNorm

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EXAMPLES = [Example.all_labelled(np.arange(start, stop)) for start, stop in ((20, 29), (50, 55))]
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ON_EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
QWEN3_5 = {"head_dim": 16, "layer_types": ["full_attention"]}
QWEN3_5["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 0]}
# The shape, LoRA's settings, and the parts that must run through our kernels, besides lone norms.
CASES = {
    "llama": ({}, {}, {Layer, Attention, Mlp}),
    "qwen2": ({}, {}, {Layer, Attention, Mlp}),
    "qwen3": ({"head_dim": 8}, {}, {Layer, Attention, Mlp}),
    "mistral": ({"sliding_window": 4}, {}, {Layer, Attention, Mlp}),
    "qwen3_moe": (MOE, ON_EXPERTS, {Layer, Attention, Experts}),
    "mixtral": ({}, {"target_modules": ["q_proj"]}, {Layer, Attention, Experts}),
    "granite": ({"residual_multiplier": 0.9}, {}, {Attention, Mlp}),  # its layer differs by one factor
    "gemma": ({"head_dim": 8}, {}, {Layer, Attention, Mlp}),
    "gemma3_text": ({"head_dim": 8, "sliding_window": 4}, {}, {Attention, Mlp}),
    "phi3": ({"partial_rotary_factor": 0.5}, {}, {Attention, Mlp}),
    "qwen3_5_text": (QWEN3_5, {}, {Attention, Mlp}),
    "cohere": ({}, {}, {Mlp}),  # its RoPE interleaves
}


def fused_and_plain(name, load=lambda model: model, shape=None, **groups):
    """A model with `fusion=triton`, and a copy without."""
    torch.manual_seed(0)
    own_shape, settings, _ = CASES[name]
    model = adapted(load(bare(name, num_hidden_layers=1, **own_shape | (shape or {}))), **settings).to(DEVICE)
    for weight in (each for each in model.parameters() if each.ndim == 1):  # norms and biases
        weight.data += 0.1 * torch.randn_like(weight)
    plain, setup = deepcopy(model), winner(fusion={"triton": True}, **groups).setup
    options = {group: option for group, option in setup.options.items() if group != "checkpointing"}
    return model, AppliedSetup(CausalLM(), model.get_base_model(), setup, torch.device(DEVICE), options), plain


def assert_same_step(model, applied, plain):
    (loss := applied.loss(EXAMPLES, 1).share).backward()
    rows = (torch.tensor(example.ids[None], device=DEVICE) for example in EXAMPLES)
    (expected := sum(plain(input_ids=ids, labels=ids, num_items_in_batch=1).loss for ids in rows)).backward()
    own, true = ([weight.grad for weight in each.parameters() if weight.requires_grad] for each in (model, plain))
    torch.testing.assert_close([loss, *own], [expected, *true], rtol=1e-4, atol=1e-4)


def parts_called(model):
    calls = next((each.forward.calls for each in model.modules() if isinstance(each.forward, PARTS)), Counter())
    return {part for part in PARTS if calls[part.name]} - {RmsNorm}


@pytest.mark.parametrize("name", CASES)
def test_only_parts_with_the_known_code_are_fused(name):
    model, applied, plain = fused_and_plain(name)
    assert_same_step(model, applied, plain)
    assert isinstance(model.get_decoder().norm.forward, RmsNorm) is (name != "cohere")
    assert parts_called(model) == CASES[name][2]


@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral"])
def test_ligers_experts_never_run_where_ours_will(name, monkeypatch):
    monkeypatch.delattr(pytest.importorskip("liger_kernel.transformers.swiglu"), "LigerFusedMoEFunction")
    model, applied, plain = fused_and_plain(name, kernels={"liger": ["swiglu"]})
    assert_same_step(model, applied, plain)
    assert parts_called(model) == CASES[name][2]


def kept_values(model, applied, tokens):
    """The values that the model's layer keeps of an example for the backward pass, with its weights."""
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes() / tensor.element_size()
        return tensor

    layer = model.get_base_model().model.layers[0]
    with patch.object(layer, "forward", saved_tensors_hooks_around(layer.forward, keep)):
        applied.loss([Example.all_labelled(np.arange(tokens))], 1)
    return sum(kept.values())


def saved_tensors_hooks_around(forward, keep):
    def hooked(hidden, **keywords):
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            return forward(hidden.requires_grad_(), **keywords)

    return hooked


@pytest.mark.parametrize("name", CASES)
def test_a_layers_widths_are_counted_unless_it_has_experts_or_another_attention(name):
    inner = fused_and_plain(name)[2].get_base_model()
    widths = FusedWidths.of(list(inner.model.layers), facts_of(inner))
    assert bool(widths) == (name not in ("qwen3_moe", "mixtral", "qwen3_5_text", "cohere"))


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3_text"])
def test_the_memory_that_a_fused_layer_keeps_is_predicted(name):
    shape = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
    shape |= {"sliding_window": 64} if name == "gemma3_text" else {}  # for a shorter one, a CPU keeps a mask
    model, applied, plain = fused_and_plain(name, shape=shape)
    inner = plain.get_base_model()
    widths = FusedWidths.of(list(inner.model.layers), facts_of(inner))
    predicted = widths.under(applied.setup) + widths.queries * (DEVICE == "cpu")  # which copies attention's output
    per_token = (kept_values(model, applied, 64) - kept_values(model, applied, 32)) / 32
    assert 0 <= per_token - predicted < 256  # it leaves out RoPE's tables, and the adapters' ranks


def hook_a_norm(layer):
    layer.self_attn.k_norm.register_forward_hook(lambda module, args, output: 2 * output)


def patch_the_activation(layer):
    layer.mlp.act_fn.forward = torch.tanh


def unfreeze_the_norms(layer):
    for norm in (layer.input_layernorm, layer.self_attn.q_norm):
        norm.requires_grad_()


@pytest.mark.parametrize(
    ("change", "part"), [(hook_a_norm, Attention), (patch_the_activation, Mlp), (unfreeze_the_norms, None)]
)
def test_a_part_that_changes_later_runs_its_own_code_unless_the_kernel_covers_that(change, part):
    model, applied, plain = fused_and_plain("qwen3")
    for each in (model, plain):
        change(each.get_decoder().layers[0])
    assert_same_step(model, applied, plain)
    assert parts_called(model) == CASES["qwen3"][2] - {part}


@pytest.mark.parametrize("name", ["qwen3", "qwen3_moe"])
@pytest.mark.parametrize("adapters", [True, False])
def test_it_generates_as_before(name, adapters):
    model, _, plain = fused_and_plain(name)

    def logits(model):
        with nullcontext() if adapters else model.disable_adapter():
            options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
            return model.eval().generate(input_ids=torch.tensor([[11, 12, 13]], device=DEVICE), **options).logits

    torch.testing.assert_close(logits(model), logits(plain), rtol=1e-4, atol=1e-4)


def test_4_bit_layers_go_through_the_same_kernels():
    pytest.importorskip("bitsandbytes")
    model, applied, plain = fused_and_plain("llama", in_4_bits)
    assert_same_step(model, applied, plain.train())  # as loaded, in eval mode, some CPUs would repack it for inference
    assert parts_called(model) == {Layer, Attention, Mlp}


@pytest.mark.parametrize(("name", "with_gradients"), [("llama", False), ("qwen2", False), ("llama", True)])
def test_a_reference_pass_dequantises_as_training_does_unless_autograd_would_keep_the_matrices(name, with_gradients):
    pytest.importorskip("bitsandbytes")
    model, _, plain = fused_and_plain(name, in_4_bits)

    def logits(model):
        with model.train().disable_adapter(), torch.set_grad_enabled(with_gradients):
            return model(input_ids=torch.tensor([[11, 12, 13]], device=DEVICE)).logits

    with patch.object(dequantising.Fused, "dense", autospec=True, side_effect=dequantising.Fused.dense) as dense:
        torch.testing.assert_close(logits(model), logits(plain), rtol=1e-4, atol=1e-4)
    assert dense.call_count == (0 if with_gradients else 7)


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "mistral", "phi3"])
def test_decoding_takes_one_kernel_for_each_lora_layer_and_each_attention(name):
    model, _, plain = fused_and_plain(name)
    model, sample = model.eval().get_base_model(), torch.arange(10, 50, device=DEVICE)
    decoder = Decoder(model, sample.device, uses_triton=True)
    decoder.captures_graphs = False
    own = probe.observe(plain.eval().generate, sample)
    with (
        patch.object(decoding, "linear", wraps=decoding.linear) as linear,
        patch.object(decoding, "attention", wraps=decoding.attention) as attention,
    ):
        ours = probe.observe(partial(sampling.generate, decoder, model.generate), sample)
    assert distance(ours.logits, own.logits) < 1e-3
    assert attention.call_count == probe.TOKENS - 1
    assert linear.call_count == attention.call_count * sum(hasattr(each, "lora_A") for each in model.modules())

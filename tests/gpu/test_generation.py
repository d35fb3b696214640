"""Decoding from CUDA graphs, on weights that move."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
from grpo_jobs import generating_job
from jobs import adapted, bare, in_4_bits, live_shadows, winner

from sweeper.kernels.checks import distance
from sweeper.options.generation import probe, sampling
from sweeper.options.generation.decoder import Decoder

MODELS = {
    "fp32": adapted,
    "4 bits": lambda: adapted(in_4_bits()),
    "a window": lambda: adapted(bare("mistral", sliding_window=5)),
}


@pytest.mark.parametrize("name", MODELS)
def test_replays_follow_the_adapter(name):
    model = MODELS[name]().cuda().eval().get_base_model()
    decoder, sample = Decoder(model, model.device), torch.arange(10, 50).cuda()
    captures = []
    for _ in range(3):
        with torch.autocast("cuda", torch.float16, enabled=name == "4 bits"):
            own = probe.observe(model.generate, sample)
            ours = probe.observe(partial(sampling.generate, decoder, model.generate), sample)
        assert ours.tokens.tolist() == own.tokens.tolist()
        assert distance(ours.logits, own.logits) < (0.02 if name == "4 bits" else 1e-3)
        captures.append(decoder.captures)
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data.normal_(std=0.1)
    assert decoder.replays == 3 * (probe.TOKENS - 1)
    assert captures[1:] == [0, 0]


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_decoding_goes_through_our_attention_layer(family):
    """It runs in Triton's interpreter too."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = bare(family, head_dim=16).to(device).eval()
    sample = torch.arange(10, 50, device=device)
    own = probe.observe(model.generate, sample)
    from sweeper.models import fused_layers

    fused_layers.install(model)
    decoder = Decoder(model, device)
    attention = model.model.layers[0].self_attn.forward
    with patch.object(attention, "own_forward", side_effect=AssertionError):
        ours = probe.observe(partial(sampling.generate, decoder, model.generate), sample)
    assert distance(ours.logits, own.logits) < 1e-3


@pytest.mark.ampere
def test_grpo_decodes_from_graphs_under_our_kernels(tmp_path):
    options = {"precision": {"dtype": "bf16"}, "fusion": {"triton": True}, "attention": {"backend": "flash"}}
    job = generating_job(arguments={"use_cpu": False, "bf16": True, "gradient_checkpointing": True})
    with live_shadows() as built:
        ours = job.run(tmp_path, winner(generation={"kind": "graphs"}, prefix={"mode": "shared"}, **options))
    assert not ours.applied.left_out.keys() & {"generation", "prefix"}, ours.applied.left_out
    assert built[-1].applied.decoder.replays
    assert ours.update.isfinite().all()

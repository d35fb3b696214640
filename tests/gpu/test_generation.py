"""Decoding from CUDA graphs, on weights that move."""

from functools import partial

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
@pytest.mark.parametrize("uses_triton", [False, True])
def test_replays_follow_the_adapter(name, uses_triton):
    model = MODELS[name]().cuda().eval().get_base_model()
    decoder, sample = Decoder(model, model.device, uses_triton), torch.arange(10, 50).cuda()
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


@pytest.mark.ampere
def test_grpo_decodes_from_graphs_under_our_kernels(tmp_path):
    options = {"precision": {"dtype": "bf16"}, "fusion": {"triton": True}, "attention": {"backend": "flash"}}
    job = generating_job(arguments={"use_cpu": False, "bf16": True, "gradient_checkpointing": True})
    with live_shadows() as built:
        ours = job.run(tmp_path, winner(generation={"kind": "graphs"}, prefix={"mode": "shared"}, **options))
    assert not ours.applied.left_out.keys() & {"generation", "prefix"}, ours.applied.left_out
    assert built[-1].applied.decoder.replays
    assert ours.update.isfinite().all()

"""What a refusal advises to try is not refused in its turn."""

import re

import pytest
import torch
from jobs import Job, adapted, bare

from sweeper.config import DeviceKind, Machine, ModelFacts, Workload
from sweeper.errors import Unsupported
from sweeper.options.base import Context
from sweeper.options.precision import Dtype
from sweeper.options.setup import SETUP_GROUPS
from sweeper.plan import requests
from sweeper.plan.composer import composing
from sweeper.shadow import install

T4, H100 = Machine(DeviceKind.cuda, before_ampere=True), Machine(DeviceKind.cuda)


def resolved(words, context):
    with composing() as composer:
        setup = requests.choose(words, composer, "the test").setup
    for group in SETUP_GROUPS:
        setup = setup.with_option(group, setup.options[group].resolve(context(setup)))
    return setup


def advice_on(attempt, words):
    with pytest.raises(Unsupported, match="try ") as refusal:
        attempt(words)
    return re.findall(r"\S+=\S+", re.split(r",| or ", str(refusal.value).partition("try ")[2])[0])


@pytest.mark.parametrize(
    ("machine", "words"),
    [
        (T4, "batching=packed attention=flash"),
        (T4, "batching=packed attention=triton"),
        (T4, "kernels=liger-all"),
        (H100, "batching=packed attention=cudnn"),
        (H100, "batching=packed attention=cudnn deterministic=true"),
    ],
)
def test_before_a_cell_starts(machine, words):
    def context(setup):
        return Context(setup, Workload(), ModelFacts(""), machine, longest=100)

    def attempt(words):
        setup = resolved(words, context)
        assert setup.precision.dtype is (Dtype.fp16 if machine is T4 else Dtype.bf16)
        setup.require_support(context(setup))

    attempt([*words.split(), *advice_on(attempt, words.split())])


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("llama4_text", {"attention_chunk_size": 4, "intermediate_size_mlp": 16, "num_local_experts": 2}),
        ("lfm2", {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2}),
        ("stablelm", {}),
    ],
)
def test_once_the_model_has_run(family, shape):
    def attempt(words):
        model = bare(family, **shape)
        setup = resolved(words, lambda setup: install.context_of(model, setup))
        with torch.no_grad():
            install.bare(model, setup).install(setup.options)

    attempt(["batching=packed", *advice_on(attempt, ["batching=packed"])])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_gpt2_is_taken_for_the_causal_language_model_that_it_is(tmp_path):
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)
    ours, _ = Job(lambda: adapted(bare("gpt2", **no_dropout), target_modules=["c_attn"])).compare(tmp_path)
    assert not ours.applied.left_out

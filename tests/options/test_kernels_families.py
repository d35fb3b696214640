"""fla is for gated delta networks, though configs call other layers linear attention too."""

import inspect
from dataclasses import replace

import pytest
from model_types import tiny_model
from transformers.models.qwen3_5 import modeling_qwen3_5

from sweeper.errors import Unsupported
from sweeper.models import recurrent
from sweeper.models.byte_tokenizer import byte_tokenizer
from sweeper.models.rebinding import as_function
from sweeper.options.kernels import Kernels
from sweeper.options.setup import Setup


@pytest.mark.parametrize("name", ["qwen3_next", "jamba", "granitemoehybrid", "mamba2", "kimi_linear"])
def test_fla_is_used_and_advised_only_for_gated_delta_networks(lab, name):
    tiny_model(name).save_pretrained(lab.path / name)
    byte_tokenizer().save_pretrained(lab.path / name)
    prepared = lab.plan(
        f"model={lab.path / name}", "data=sample", "adapter=full", "launcher=slurm", "device=cuda"
    ).prepared
    gated_delta, installed = name == "qwen3_next", "fla-core" in prepared.machine.versions
    assert any(".[fla]" in note for note in prepared.notes) is (gated_delta and not installed)

    context = replace(prepared.context(Setup()), machine=replace(prepared.machine, versions={"fla-core": "0.6"}))
    assert Kernels().resolve(context).fla is gated_delta
    if not gated_delta:
        with pytest.raises(Unsupported, match="no gated delta network"):
            Kernels(fla=True).require_support(context)


@pytest.mark.parametrize("name", [recurrent.DELTA_RULE, recurrent.CONVOLUTION])
def test_flas_reference_implementation_is_transformers_own_torch_code(name):
    """Each wrapper around it, from transformers or from the `kernels` package, may dispatch to fla itself."""
    code = inspect.unwrap(as_function(getattr(modeling_qwen3_5, name))).__code__
    assert (code.co_filename, code.co_name) == (modeling_qwen3_5.__file__, name)

"""The options that need a GPU: each computes the plain model's step, changes its model alone, and can be undone."""

from copy import deepcopy

import pytest
import torch
from undoing import Subject, assert_same, process_state

from sweeper.config import Check
from sweeper.models.edits import Edits, shared_objects

MODEL = "model=qwen3", "model.shape.hidden_size=128", "model.shape.head_dim=64", "model.shape.intermediate_size=256"
HYBRID = "model=qwen3.5", "model.shape.linear_key_head_dim=128", "model.shape.linear_value_head_dim=128"
# Overrides, a package that they need, a proof that they acted, and the largest error of the whole gradient.
CASES = {
    "fla": ([*HYBRID, "batching=packed", "kernels=fla"], "fla", "its convolution and 1 gated norms", 0.05),
    "tf32": (["precision=tf32"], "torch", "ran in TF32", 0.005),
    "flex": (["attention=flex", "batching=packed"], "torch", "flex attention ran as", 0.03),
    "fp32": (["precision=fp32"], "torch", "ran in fp32", 1e-4),
    "compile": (["compile=layers", "batching=packed", "fusion=all"], "torch", "2 layers ran as", 0.03),
    "cudnn": (["attention=cudnn", "batching=packed", "data=benchmark"], "torch", "cuDNN took", 0.03),
    "triton attention": (["attention=triton", "batching=packed"], "triton", "calls of triton", 0.03),
    "graphed triton": (["attention=triton", "batching=packed", "graphs=cuda"], "triton", "replays of CUDA", 0.03),
    "compiled liger": (["compile=layers", "kernels=liger-all"], "liger_kernel", "1 rope", 0.03),
    "selective": (["checkpointing=selective", "attention=flash"], "torch", "calls were recomputed", 0.03),
    "fp8": (["precision=fp8"], "torchao", "14 linear layers compute in fp8", 0.3),
    "liger": (["kernels=liger-all", "batching=packed", "fusion=all"], "liger_kernel", "2 swiglu, 1 rope", 0.03),
    "triton": (["fusion=triton", "batching=packed"], "triton", "Triton kernels for", 0.03),
    "triton on liger": (["fusion=triton", "batching=packed", "kernels=liger-all"], "liger_kernel", "calls of", 0.03),
    "graphs": (["graphs=cuda", "batching=packed", "fusion=all"], "torch", "replays of CUDA graphs", 0.03),
}


def subject(lab, *overrides):
    model = () if "model=qwen3.5" in overrides else MODEL
    return Subject(lab, "device=cuda", "adapter.rank=16", "data.max_length=2100", *model, *overrides)


def size(config):
    """Of a Triton kernel's configuration. The larger ones may not fit in shared memory."""
    return config.num_stages, sum(config.kwargs.values()), -config.num_warps


def plain_gradient(model, examples):
    for example in examples:
        ids, labelled = (torch.tensor(array[None], device="cuda") for array in (example.ids, example.labelled))
        model(input_ids=ids, labels=ids.where(labelled, -100), num_items_in_batch=1, use_cache=False).loss.backward()
    gradient = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])
    model.zero_grad()
    return gradient


@pytest.mark.parametrize("name", CASES)
@pytest.mark.ampere
def test_an_option_acts_matches_the_plain_model_and_is_undone(lab, name, monkeypatch):
    overrides, package, proof, tolerance = CASES[name]
    pytest.importorskip(package)
    if name == "fla":  # compiling all configurations of its kernels takes minutes
        monkeypatch.setattr("triton.runtime.Autotuner.prune_configs", lambda tuner, _: [min(tuner.configs, key=size)])
    case = subject(lab, *overrides)
    model, other, process = case.model, deepcopy(case.model), process_state()
    before, expected = case.plain(model), plain_gradient(model, case.examples)

    with Edits(shared_objects(model)) as shared:
        case.apply()
    applied, applied.checks.recording = model.applied, True
    found = torch.cat([gradient.flatten() for gradient in case.under_setup(model)[1:]])
    applied.checks.compare()

    proofs = applied.proofs + [line for change in applied.changes.values() for line in change.prove_step()]
    assert any(proof in line for line in proofs), proofs
    assert (found - expected).norm() < tolerance * expected.norm()
    assert max(applied.checks.errors.values(), default=0) < Check.stand_in_tolerance
    assert name != "fla" or len(applied.checks.errors) == 4  # its three kernels, and flash
    assert not [edit for edit in shared if callable(edit.before) and "transformers" in repr(edit.owner)]
    if name not in ("tf32", "fp32"):  # torch's switch for TF32 is the whole process's
        assert_same(case.plain(other), before)
    vars(model).pop("applied").undo()
    assert_same(case.plain(model), before)
    assert process_state() == process

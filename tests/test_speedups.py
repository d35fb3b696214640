"""The options that buy speed: each acts, and computes the reference's step."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lab import row, rows
from test_setups import example, layer_calls, saved_bytes
from torch.utils.flop_counter import FlopCounterMode

from sweeper.errors import Unsupported
from sweeper.judge.selection import mfu
from sweeper.kernels import fla, varlen
from sweeper.kernels.checks import KernelChecks
from sweeper.kernels.varlen import BOUNDS, Bounds
from sweeper.models import recurrent
from sweeper.models.flops import step_flops
from sweeper.options import budget

ARCHITECTURES = ["llama", "qwen3", "qwen3.5", "gemma", "gpt2", "moe"]
# Each setup, and the words with which it must prove that it acted.
SETUPS = {
    "batching=packed": "left its neighbours' losses unchanged",
    "batching=packed attention=eager": "left its neighbours' losses unchanged",
    "checkpointing=partial budget=150": "layer calls were recomputed",
    "checkpointing=selective": "layer calls were recomputed",
    "fusion=loss": "made in the forward pass",
    "fusion=optimizer": "step in one kernel",
    "fusion=lora-uncast": "take their input uncast",
    "fusion=lora": "add in place",
    "batching=packed fusion=all checkpointing=partial budget=150 precision=bf16": "add in place",
}


def sweep_setups(lab, setups, *overrides):
    named = {str(index): {"use": setup.split()} for index, setup in enumerate(setups)}
    lab.option("experiment", "listed", {"setups": named}, "# @package _global_\n")
    return lab.sweep("+experiment=listed", "check.logic=all", *overrides)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_option_acts_and_matches_the_reference(lab, name):
    workload = sweep_setups(lab, SETUPS, f"model={name}")
    for cell in rows(workload):
        setup, proof = list(SETUPS.items())[int(cell.name)]
        assert (cell.verdict, cell.logic) == ("equivalent", "passed"), (setup, cell.reason)
        assert any(proof in line for line in cell.proofs), (setup, cell.proofs)
        assert (cell.padding == 0) or "packed" not in setup


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_compiled_layers_act_and_match_the_reference(lab, name):
    torch.compiler.reset()
    workload = lab.sweep(f"model={name}", "compile=layers", "batching=packed", "fusion=all", "budget=2k")
    cell = row(workload)
    assert (cell.verdict, cell.logic) == ("equivalent", "passed"), cell.reason
    assert any(proof.startswith("compile: 2 layers ran as") for proof in cell.proofs)
    assert not lab.folder.cell(cell.id).read_result().warnings


def test_a_function_that_stays_eager_is_named(lab):
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend="eager"):  # tracing is what fails, so no code need be built
        workload = lab.sweep("compile=layers", "kernels.patch=patches.uncompilable_norm")
    assert any("left _norm_in_a_broken_loop in eager mode" in warning for warning in workload.warnings)


def test_a_compiler_that_does_nothing_is_reported(lab):
    with torch.compiler.set_stance("force_eager"):
        cell = row(lab.sweep("compile=layers"))
    assert (cell.status, "fell back to eager" in cell.reason) == ("unsupported", True)


def test_flex_attention_may_not_fall_back_to_eager(lab):
    """A CPU has no backward pass for it, so this stops at the forward one."""
    torch.compiler.reset()
    with torch.compiler.set_stance("force_eager"):
        training, _ = lab.build("attention=flex")
    with pytest.raises(Unsupported, match="fell back to eager"):
        training.applied.changes["attention"].prove_step()
    with torch.compiler.set_stance(force_backend="eager"), torch.no_grad():
        training.applied.loss([example(20)], 1)
    assert training.applied.changes["attention"].prove_step()[0].startswith("compile: flex attention ran as")


@pytest.mark.parametrize("overrides", [["adapter=full"], ["adapter.targets=[q_proj,lm_head]"]])
def test_the_fused_loss_trains_the_head_too(lab, overrides):
    cell = row(lab.sweep("model=gemma", "fusion=all", *overrides))
    assert (cell.verdict, cell.logic) == ("equivalent", "passed"), cell.reason


@pytest.mark.parametrize("upset", ["nothing", "input", "scale", "adapter"])
def test_lora_layers_compute_as_one_only_while_that_is_right(lab, upset):
    def outputs_and_gradients(fusion):
        training, _ = lab.build("model=qwen2", f"fusion={fusion}")
        attention = training.applied.model.model.layers[0].self_attn
        x = torch.linspace(-1, 1, 96).view(1, 3, 32).requires_grad_()
        attention.k_proj.scale_layer(3 if upset == "scale" else 1)
        attention.k_proj.enable_adapters(upset != "adapter")
        outputs = attention.q_proj(x), attention.k_proj(2 * x if upset == "input" else x), attention.v_proj(x)
        torch.cat(outputs, -1).sin().sum().backward()
        gradients = [weight.grad for weight in attention.parameters() if weight.grad is not None]
        return training.applied.proofs, [*outputs, x.grad, *gradients]

    (proofs, fused), (_, plain) = map(outputs_and_gradients, ("lora", "none"))
    assert any("4 groups of LoRA layers share an input" in proof for proof in proofs)
    torch.testing.assert_close(fused, plain)


def test_flas_kernels_are_not_tuned_on_the_probe(lab, monkeypatch):
    monkeypatch.setattr(fla, "_load", lambda kernel: pytest.fail(f"{kernel} ran"))
    training, steps = lab.build("model=qwen3.5", "batching=packed", "kernels=fla")
    with pytest.raises(pytest.fail.Exception, match="causal_conv1d ran"):
        training.backward([steps.later])


def test_fla_gets_a_padded_batch_as_one_row_with_the_same_bounds_in_every_layer(monkeypatch):
    calls = []

    def kernel(query, key, value, *_, cu_seqlens, cu_seqlens_cpu, **__):
        calls.append((value.shape[:2], cu_seqlens, cu_seqlens_cpu))
        return [value * 2]

    monkeypatch.setattr(fla, "_load", lambda _: kernel)
    x, gate = torch.randn(3, 5, 2, 4), torch.randn(3, 5, 2)
    for inferring in (True, False, False):
        with torch.inference_mode(inferring):
            assert torch.equal(recurrent._delta_rule(None, KernelChecks(), x, x, x, g=gate, beta=gate)[0], x * 2)
    _, (shape, *first), (_, *second) = calls
    assert not any(offsets.is_inference() for offsets in first)
    assert shape == (1, 15)
    assert [offsets.tolist() for offsets in first] == [[0, 5, 10, 15]] * 2
    assert list(map(id, first)) == list(map(id, second))


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gpt2"])
def test_a_packed_step_reads_no_value_back_from_the_device(lab, name):
    """Each such read would make Python wait for the GPU, and then the GPU for Python."""
    training, steps = lab.build(f"model={name}", "batching=packed", "fusion=all", "checkpointing=none")
    with torch.profiler.profile() as profiler:
        training.backward([steps.later])
    operations = {event.name for event in profiler.events()}
    assert "aten::mm" in operations
    assert not operations & {"aten::is_nonzero", "aten::nonzero", "aten::equal"}


def test_state_that_crosses_packed_examples_is_found(lab, monkeypatch):
    monkeypatch.setattr(recurrent, "_bounds", lambda *_: None)
    cell = row(lab.sweep("model=qwen3.5", "batching=packed"))
    assert (cell.status, "packed examples leak" in cell.reason) == ("unsupported", True)


def test_flas_convolution_gets_its_gradient_contiguous(monkeypatch):
    """scripts/check-fla.py runs the real kernel."""

    class Copy(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.contiguous())
        backward = staticmethod(lambda ctx, gradient: gradient.as_strided(gradient.shape, (30, 5, 1)))

    monkeypatch.setattr(fla, "_load", lambda _: lambda x, *_, **__: [Copy.apply(x)])
    x, upstream = torch.randn(1, 5, 6, requires_grad=True), torch.randn(1, 5, 6)
    recurrent._convolution(None, KernelChecks(), x, torch.ones(5, 4), **{BOUNDS: Bounds([6], x.device)}).backward(
        upstream
    )
    assert torch.equal(x.grad, upstream)


@pytest.mark.parametrize(
    ("model", "device", "told"), [("qwen3.5", "cuda", True), ("qwen3.5", "cpu", False), ("qwen3", "cuda", False)]
)
def test_a_user_who_lacks_fla_is_told_before_any_cell_runs(lab, model, device, told):
    prepared = lab.plan(f"model={model}", "launcher=slurm", f"device={device}").prepared
    if "fla-core" in prepared.machine.versions:
        pytest.skip("fla is installed")
    assert any("install sweeper[fla]" in note for note in prepared.notes) is told


def test_what_needs_a_gpu_says_so(lab):
    setups = [f"attention={name}" for name in ("flash", "cudnn", "flex", "flash2")]
    setups += ["kernels=liger-all", "kernels=fla", "precision=fp8"]
    workload = sweep_setups(lab, setups, "model=qwen3.5")
    assert {(cell.status, cell.reason.endswith("needs a GPU")) for cell in rows(workload)} == {("unsupported", True)}


def test_partial_checkpointing_keeps_memory_level_past_the_budget(lab):
    training, _ = lab.build("checkpointing=partial", "budget=100", "model.shape.num_hidden_layers=8")
    assert (layer_calls(training, [example(100)]), layer_calls(training, [example(101)])) == (1, 2)
    at_budget = saved_bytes(training, [example(100)])
    for tokens, layers in ((101, 1), (200, 4), (400, 6)):
        assert 0.8 * at_budget < saved_bytes(training, [example(tokens)]) < 1.25 * at_budget
        assert training.applied.layers[0].forward.func.__self__.active == layers


def test_selective_checkpointing_does_not_repeat_the_large_products(lab):
    def flops(mode):
        training, _ = lab.build(f"checkpointing={mode}", "model.shape.hidden_size=160")
        with FlopCounterMode(display=False) as counter:
            training.backward([[example(64)]])
        return counter.get_total_flops()

    assert flops("none") < flops("selective") < 1.05 * flops("none") < flops("full") / 1.2


@pytest.mark.parametrize("adapter", ["lora", "full"])
def test_flops_agree_with_torchs_own_count(lab, adapter):
    training, _ = lab.build(
        f"adapter={adapter}", "checkpointing=none", "fusion=loss", "model.shape.num_hidden_layers=16"
    )
    with FlopCounterMode(display=False) as counter:
        training.backward([[example(8)]])
    assert step_flops(training.applied.model, [8], 7) == pytest.approx(counter.get_total_flops(), rel=0.03)


def test_an_unknown_device_has_no_peak():
    assert mfu(494.5e12, "NVIDIA H100 80GB HBM3") == 0.5
    assert mfu(494.5e12, "NVIDIA H999") is None


@given(st.lists(st.integers(2, 3000), min_size=1, max_size=60), st.integers(1, 5000))
def test_packing_keeps_every_example_and_the_budget(lengths, tokens):
    batches = budget.split_packed([range(length) for length in lengths], tokens)
    assert sorted(len(item) for batch in batches for item in batch) == sorted(lengths)
    assert all(len(batch) == 1 or 0 < sum(map(len, batch)) <= tokens for batch in batches)


@pytest.mark.parametrize(("window", "cap"), [(None, None), (3, None), (3, 0.5)])
def test_the_stand_in_is_attention_within_each_sequence(window, cap):
    query, (key, value) = torch.randn(12, 4, 8), torch.randn(2, 12, 2, 8)
    output = varlen.plain(varlen.Call(Bounds([7, 5], query.device), 0.3, window, cap, 0), query, key, value)
    for token, head in np.ndindex(12, 4):
        seen = slice(max(0 if token < 7 else 7, token + 1 - (window or 12)), token + 1)
        scores = key[seen, head // 2] @ query[token, head] * 0.3
        weights = (cap * torch.tanh(scores / cap) if cap else scores).softmax(0)
        torch.testing.assert_close(output[token, head], weights @ value[seen, head // 2])


def test_a_kernel_with_a_wrong_backward_pass_departs_from_its_stand_in():
    stand_ins = KernelChecks()
    stand_ins.recording = True
    stand_ins.run("honest", torch.sin, torch.sin, torch.randn(99).bfloat16())
    stand_ins.run("faulty", lambda x: 0.9 * x.sin() + 0.1 * x.sin().detach(), torch.sin, torch.randn(99).bfloat16())
    stand_ins.compare()
    assert stand_ins.errors["honest"] < 0.01
    assert stand_ins.errors["faulty"] == pytest.approx(0.1, abs=0.01)

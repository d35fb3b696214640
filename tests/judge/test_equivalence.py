"""Faulty setups fail, correct ones pass, and a failure says what is wrong."""

import pytest
from lab import row, rows

from sweeper.cli import main
from sweeper.config import Check
from sweeper.judge.equivalence import runtime_checks
from sweeper.records.results import Result, Speed
from sweeper.report import wording


def planted(lab, name, *overrides):
    workload = lab.sweep("kernels=custom", f"kernels.patch={name}", *overrides)
    return row(workload)


def test_key_biases_whose_true_gradient_is_zero_pass(lab):
    workload = lab.sweep("model=gpt2", "adapter=full", "attention=eager", "precision=fp32,bf16", "batching=packed")
    assert {cell.verdict for cell in rows(workload)} == {"equivalent"}


BF16, FP32, PLUNGING = [10.955, 10.806, 10.757], [10.745, 10.506, 10.306], [10.745, 9, 5]


@pytest.mark.parametrize(
    ("own", "baselines", "finer_by", "drifts"),
    [(FP32, BF16, 16, False), (BF16, FP32, -16, False), (FP32, BF16, 0, True), (PLUNGING, FP32, -16, True)],
)
def test_only_a_finer_precision_may_learn_sooner_than_the_baseline(own, baselines, finer_by, drifts):
    own, baselines = (Speed([1], [1], [[1]], 0, losses) for losses in (own, baselines))
    assert any(runtime_checks(Result("ok", speed=own), baselines, finer_by, Check())) == drifts


@pytest.mark.slow
def test_pure_bf16_is_different_where_it_loses_its_updates_and_only_there(lab):
    lost, kept = (row(lab.sweep("precision=bf16-pure", f"optimizer.lr={lr}")) for lr in (1e-5, 1e-2))
    assert (lost.verdict, lost.diagnosis.check) == ("different", "update")
    assert kept.verdict == "equivalent", kept.reason


@pytest.mark.parametrize(
    ("name", "direction", "layer"),
    [("one_channel_of_a_gradient_lost", "backward", 2), ("norm_with_the_wrong_epsilon", "forward", 0)],
)
def test_a_failure_is_located(lab, name, direction, layer):
    cell = planted(lab, f"planted.{name}", "model.shape.num_hidden_layers=3", "precision=bf16")
    assert (cell.diagnosis.check, cell.diagnosis.direction, cell.diagnosis.layer) == ("logic", direction, layer)
    assert f"{direction} pass is off, from layer {layer}" in cell.reason


@pytest.mark.slow
def test_the_one_wrong_tensor_and_the_option_at_fault_are_named(lab):
    patches = "kernels.patch=planted.one_tensor_off_by_2_percent,planted.norm_through_torch"
    workload = lab.sweep("kernels=custom", patches, "budget=100,200")
    for cell in rows(workload, "kernels.patch=planted.one_tensor_off_by_2_percent"):
        assert cell.diagnosis.tensors == ["model.layers.1.self_attn.k_proj.lora_A.default.weight"]
        assert cell.reason.endswith("every cell with kernels.patch=planted.one_tensor_off_by_2_percent fails")


def test_a_different_cell_passes_at_the_tolerance_that_the_report_gives(lab, capsys):
    cell = planted(lab, "planted.one_tensor_off_by_2_percent")
    lab.retime(cell.id, 1e-6)
    (finding,) = wording.findings(lab.report())
    assert "Faster but different" in finding
    assert finding.endswith("it would pass at check.logic_tolerance=0.0202.")
    main(["report", str(lab.folder.path), *cell.would_pass])
    assert "Winner: kernels=custom" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "precision", "words"),
    [
        ("nan_on_other_data", "fp32", "the loss is NaN or inf in timed step"),
        ("overflows_on_other_data", "fp32", "the gradient's norm is NaN or inf in timed step"),
        ("overflows_on_other_data", "fp16", "fp16 overflowed and skipped timed step 2"),
        ("drifts_on_other_data", "fp32", "the loss drifts from the baseline's"),
    ],
)
@pytest.mark.slow
def test_the_timed_steps_are_watched(lab, name, precision, words):
    cell = planted(lab, f"patches.{name}", f"precision={precision}")
    assert cell.verdict == "different"
    assert words in cell.reason or words in lab.folder.cell(cell.id).result.read_text()

"""No fault passes, no honest setup fails, and a failure says what is wrong."""

import numpy as np
import pytest
import torch
from calibration import run_cases
from lab import SHAPES, row, rows

from sweeper.cli import main
from sweeper.config import Check
from sweeper.judge.equivalence import runtime_checks
from sweeper.models.upcasting import upcast_on_use
from sweeper.records.results import Result, Speed
from sweeper.report import wording
from sweeper.worker.check import checked_step
from sweeper.worker.routing import Routing

GLOBAL = "# @package _global_\n"


def planted(lab, name, *overrides):
    workload = lab.sweep("kernels=custom", f"kernels.patch={name}", *overrides)
    return row(workload)


@pytest.mark.parametrize("name", ["qwen2", "moe"])
def test_planted_faults_are_rejected_and_honest_rewrites_are_not(lab, name):
    outcomes = list(run_cases(lab, SHAPES[name]["model_type"], f"model={name}"))
    assert not [outcome for outcome in outcomes if outcome.ours and not outcome.faulty]
    assert not [outcome for outcome in outcomes if outcome.faulty and not outcome.ours and outcome.fp32_change >= 1e-3]
    missed = {outcome.name for outcome in outcomes if outcome.faulty and not outcome.ours}
    assert missed <= {"only_in_bf16_2_percent", "rope_frequencies_in_tf32"}  # which leave fp32 all but unchanged


def test_a_patch_meets_padding_even_if_the_first_step_has_none(lab):
    (outcome,) = run_cases(lab, "llama", "model=llama", "seed=7", names=["only_with_unequal_lengths"])
    assert outcome.ours


def test_key_biases_whose_true_gradient_is_zero_pass(lab):
    workload = lab.sweep("model=gpt2", "adapter=full", "attention=eager", "precision=fp32,bf16", "batching=packed")
    assert {cell.verdict for cell in rows(workload)} == {"equivalent"}


def test_a_gradient_that_nearly_cancels_passes_and_one_that_is_merely_small_is_still_checked(lab):
    (honest,) = run_cases(lab, "qwen3_5_text", "model=qwen3.5", "seed=2", names=["plain"])
    (faulty,) = run_cases(lab, "gemma2", "model=gemma", names=["one_tensor_off_by_a_thousandth"])
    assert (honest.ours, faulty.ours) == (None, "logic")


BF16, FP32, PLUNGING = [10.955, 10.806, 10.757], [10.745, 10.506, 10.306], [10.745, 9, 5]


@pytest.mark.parametrize(
    ("own", "baselines", "finer_by", "drifts"),
    [(FP32, BF16, 16, False), (BF16, FP32, -16, False), (FP32, BF16, 0, True), (PLUNGING, FP32, -16, True)],
)
def test_only_a_finer_precision_may_learn_sooner_than_the_baseline(own, baselines, finer_by, drifts):
    own, baselines = (Speed([1], [1], [[1]], 0, losses) for losses in (own, baselines))
    assert any(runtime_checks(Result("ok", speed=own), baselines, finer_by, Check())) == drifts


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
def test_the_timed_steps_are_watched(lab, name, precision, words):
    cell = planted(lab, f"patches.{name}", f"precision={precision}")
    assert cell.verdict == "different"
    assert words in cell.reason or words in lab.folder.cell(cell.id).result.read_text()


def test_controls_are_listed_with_the_main_workload(lab):
    controls = {"pure": {"use": ["precision=bf16-pure"]}, "slow": {"use": ["precision=bf16-pure", "optimizer.lr=1e-7"]}}
    lab.option("experiment", "mine", {"controls": controls}, GLOBAL)
    workload = lab.sweep("+experiment=mine")
    assert [(cell.name, cell.verdict) for cell in rows(workload, role="control")] == [
        ("pure", "different"),
        ("slow", "different"),
    ]
    assert (len(lab.manifest.studies), (lab.folder.path / "winner.yaml").exists()) == (2, True)
    assert main(["report", str(lab.folder.path)]) == 0


def test_a_control_that_passes_means_that_the_check_is_blind(lab, capsys):
    lab.option("experiment", "mine", {"controls": {"pure": {"use": ["precision=bf16-pure"]}}}, GLOBAL)
    lab.sweep("+experiment=mine", "check.update_tolerance=10", "check.factor=10")
    assert main(["report", str(lab.folder.path)]) == 1
    assert "A CONTROL PASSED: control: pure" in capsys.readouterr().out


def test_a_yardstick_so_noisy_that_little_could_fail_gives_a_warning(lab):
    assert not any("little could fail" in warning for warning in lab.sweep("precision=bf16").warnings)
    assert any("little could fail" in warning for warning in lab.sweep("precision=bf16", "check.factor=999").warnings)


def test_a_tied_choice_of_experts_is_replayed_and_a_clear_one_is_not(lab):
    training, _ = lab.build("model=moe")
    routing = Routing(
        training.applied.model, training.applied.setup.precision.exact, {"s/block/1": np.array([[1], [1]])}
    )
    routing.expect("s", 2, np.arange(2), np.arange(2))
    scores = torch.tensor([[0.4, 0.39999, 0.2], [0.4, 0.39, 0.2]])
    assert routing._choose("block", 1, scores, scores.topk(1).indices).tolist() == [[1], [0]]


@pytest.mark.parametrize("name", ["qwen3", "gpt2", "moe"])
def test_weights_widened_on_use_give_the_same_step_in_half_the_memory(lab, name):
    training, steps = lab.build(f"model={name}", "fusion=all")
    expected = checked_step(training, steps.check)
    training.discard()
    upcast_on_use(training.applied.model, training.applied.device)
    assert {weight.dtype for weight in training.applied.model.parameters() if not weight.requires_grad} == {
        torch.bfloat16
    }
    assert checked_step(training, steps.check).to_bytes() == expected.to_bytes()

"""TRL's trainers under a winner."""

from dataclasses import replace
from unittest.mock import patch

import pytest
from jobs import adapted, bare, batch_shapes, logged, winner
from transformers import PreTrainedModel
from trl_jobs import OWN_STEPS, long_pairs, sft


@pytest.mark.parametrize(
    "arguments",
    [{}, {"padding_free": True, "max_length": None}, {"packing": True, "max_length": 80}, {"loss_type": "nll"}],
    ids=str,
)
def test_plain_lora_in_sft_leaves_nothing_out_and_logs_the_same(arguments, tmp_path):
    ours, stock = sft(arguments=arguments | {"gradient_checkpointing": True}).compare(tmp_path, strict=True)
    assert ours.applied.left_out == {}
    assert logged(ours, "num_tokens") == logged(stock, "num_tokens") != []
    for metric in ("entropy", "mean_token_accuracy"):  # TRL weighs its micro-batches equally, and we the tokens
        assert logged(ours, metric) == pytest.approx(logged(stock, metric), abs=0.01)


@pytest.mark.parametrize("name", OWN_STEPS)
@pytest.mark.slow
def test_another_objective_trains_the_same_with_the_model_options(name, tmp_path):
    ours, stock = OWN_STEPS[name].compare(tmp_path)
    assert ours.applied.left_out.keys() == {"fusion"}, ours.applied.left_out
    assert "fused loss only" in ours.applied.left_out["fusion"]
    for entry, expected in zip(ours.state.log_history[:3], stock.state.log_history[:3], strict=True):
        if expected.get("rewards/margins") == 0 and "DPO" in name:  # policy and reference tie, up to rounding
            del entry["rewards/accuracies"], expected["rewards/accuracies"]
        assert entry == pytest.approx(expected, rel=1e-3, abs=1e-4)


def test_the_rounding_of_long_sums_leaves_no_option_out(tmp_path):
    trainer = long_pairs().run(tmp_path, winner(), max_steps=1)
    assert trainer.applied.left_out.keys() == {"fusion"}, trainer.applied.left_out
    assert "fused loss only" in trainer.applied.left_out["fusion"]


def experts():
    return adapted(bare("qwen3_moe", num_experts=8, num_experts_per_tok=2, moe_intermediate_size=16))


@pytest.mark.newest
@pytest.mark.parametrize("budget", [40, 1000])  # smaller than a batch, and larger than a step
def test_our_step_takes_the_balancing_loss_of_each_of_the_trainers_batches(budget, tmp_path):
    job = sft(model=experts, arguments={"router_aux_loss_coef": 0.5})
    ours, stock = job.compare(tmp_path, winner(budget={"tokens": budget}), strict=True)
    assert logged(ours, "aux_loss") == pytest.approx(logged(stock, "aux_loss"), rel=1e-4) != []


@pytest.mark.newest
def test_another_balancing_loss_is_noticed_however_small_its_coefficient(tmp_path, monkeypatch):
    monkeypatch.setattr("sweeper.loops.trainer.balancing.Balancing.share", lambda *_: 0)
    ours, _ = sft(model=experts, arguments={"router_aux_loss_coef": 1e-6}).compare(tmp_path)
    assert "the loss is off by" in ours.applied.left_out["fusion"]


@pytest.mark.newest
def test_the_reference_model_gets_no_padding_either(tmp_path):
    with batch_shapes() as shapes:
        OWN_STEPS["DPO with a reference model"].run(tmp_path, winner())
    assert {rows for rows, _ in shapes[-4:]} == {1}  # the last step's passes of both models


@pytest.mark.newest
def test_reference_passes_leave_the_models_own_checkpointing_alone(tmp_path):
    job = replace(OWN_STEPS["DPO"], arguments={"gradient_checkpointing": True})
    own = PreTrainedModel._set_gradient_checkpointing
    with patch.object(PreTrainedModel, "_set_gradient_checkpointing", autospec=True, side_effect=own) as switch:
        ours = job.run(tmp_path, winner(checkpointing={"mode": "full"}))
    inner = ours.model.get_base_model()
    assert [call.kwargs["enable"] for call in switch.call_args_list if call.args[0] is inner] == [True]
    assert inner.model.layers[0].gradient_checkpointing

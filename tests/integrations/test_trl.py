"""TRL's trainers under a winner."""

import pytest
from jobs import batch_shapes, logged, winner
from trl_jobs import OWN_STEPS, sft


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
def test_another_objective_trains_the_same_with_the_model_options(name, tmp_path):
    ours, stock = OWN_STEPS[name].compare(tmp_path)
    assert ours.applied.left_out.keys() == {"budget", "fusion"}, ours.applied.left_out
    assert "fused loss only" in ours.applied.left_out["fusion"]
    for entry, expected in zip(ours.state.log_history[:3], stock.state.log_history[:3], strict=True):
        if expected.get("rewards/margins") == 0 and "DPO" in name:  # policy and reference tie, up to rounding
            del entry["rewards/accuracies"], expected["rewards/accuracies"]
        assert entry == pytest.approx(expected, rel=1e-3, abs=1e-4)


def test_the_reference_model_gets_no_padding_either(tmp_path):
    trainer = OWN_STEPS["DPO with a reference model"].build(tmp_path, winner())
    trainer.train()
    shapes = batch_shapes(trainer.ref_model)
    trainer.train()
    assert shapes[-1][0] == 1

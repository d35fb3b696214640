"""tiling: the same step, with the MLP's activations for one tile at a time."""

from dataclasses import replace

import pytest
import torch
from jobs import Job, adapted, bare, winner
from lab import row, rows
from probes import example, peak_bytes

from sweeper.kernels.tiled import tiled

TILED = "tiling=mlp", "tiling.tokens=40"


def test_it_is_equivalent_however_batches_and_layers_are_run(lab):
    workload = lab.sweep("model=llama", *TILED, "batching=packed,padded", "checkpointing=full,none", "fusion=all")
    assert [(cell.verdict, cell.logic) for cell in rows(workload)] == [("equivalent", "passed")] * 4
    assert all(any("at most 40 tokens at a time" in proof for proof in cell.proofs) for cell in rows(workload))


@pytest.mark.parametrize("overrides", ["model=gpt2 adapter=full precision=bf16", "model=llama quantization=nf4"])
def test_other_workloads(lab, overrides):
    cell = row(lab.sweep(*overrides.split(), *TILED, "check.logic=all"))
    assert (cell.verdict, cell.logic) == ("equivalent", "passed"), cell.reason


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("model=moe", "no dense MLP"),
        ("model=llama tiling.tokens=4096", "none was tiled"),
        ("model=llama compile=layers", "recomputed in Python"),
    ],
)
def test_where_it_cannot_act_it_says_why(lab, overrides, cause):
    cell = row(lab.sweep(*TILED[: 1 if "tiling" in overrides else 2], *overrides.split()))
    assert (cell.status, cause in cell.reason) == ("unsupported", True), cell.reason


def test_it_saves_the_mlps_memory_and_computes_it_no_more_often_than_checkpointing_does(lab):
    def measure(*overrides):
        training, _ = lab.build("model=llama", "model.shape.intermediate_size=4096", "baseline.budget=1k", *overrides)
        tokens = []
        training.applied.layers[0].mlp.act_fn.register_forward_hook(lambda _, args, __: tokens.append(args[0].shape[1]))
        return peak_bytes(lambda: training.backward([[example(400)]])), tokens

    (whole_bytes, whole), (tiled_bytes, tiles) = measure("budget=512"), measure(*TILED)
    assert (whole, tiles) == ([400] * 2, [40] * 20)
    assert tiled_bytes < whole_bytes / 5


def test_the_backward_pass_draws_the_same_masks_and_calls_a_weights_hook_once():
    weight, x = torch.randn(6, requires_grad=True), torch.randn(2, 11, 6, requires_grad=True)
    weight.register_hook(lambda gradient: 2 * gradient)
    output = tiled(lambda tile: torch.dropout(tile * weight, 0.5, True), x, [weight], 4)
    after_forward = torch.get_rng_state()
    output.sum().backward()
    kept = 2 * (output != 0)
    torch.testing.assert_close([x.grad, weight.grad], [kept * weight, 2 * (kept * x).sum((0, 1))])
    assert torch.equal(torch.get_rng_state(), after_forward)


def test_a_trainer_trains_the_same(tmp_path):
    ours, _ = Job().compare(tmp_path, winner(tiling={"tokens": 16}), strict=True)
    assert "tiling: 2 MLPs treat each token apart" in ours.applied.proofs


@pytest.mark.parametrize(
    ("mix", "cause"),
    [
        (lambda x: x + x.roll(1, 1), "no dense MLP"),
        (lambda x: x * torch.linspace(0.5, 1.5, x.shape[1])[:, None], "no dense MLP"),
        (lambda x: x + x.mean(1, keepdim=True) * (x.shape[1] > 48), "is off by"),  # too long for the probe
    ],
)
def test_an_mlp_that_mixes_tokens_is_left_whole(tmp_path, mix, cause):
    def model():
        for layer in (made := bare()).model.layers:
            layer.mlp.act_fn.forward = mix
        return adapted(made)

    job = replace(Job(model), arguments={"per_device_train_batch_size": 1})
    trainer = job.run(tmp_path, winner(tiling={"tokens": 4096}, batching={"layout": "fixed", "size": 1}))
    assert cause in trainer.applied.left_out["tiling"]

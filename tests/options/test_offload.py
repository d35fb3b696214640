"""offload, on a CPU that stands in for a GPU. tests/gpu/test_offload.py has the real copies."""

from dataclasses import replace
from functools import partial

import bitsandbytes
import pytest
import torch
from jobs import Job, adapted, bare, token_rows, winner
from lab import row, rows
from offloading import assert_steps_alike, in_small_pieces, trained
from probes import example, peak_bytes
from trl_jobs import OWN_STEPS
from undoing import Subject, assert_undone

import sweeper
from sweeper.errors import BadInput
from sweeper.options.base import Context
from sweeper.report import wording

ALL = winner(offload={"mode": "all"}, checkpointing={"mode": "full"})
WIDE = Job(
    lambda: bare(hidden_size=64), arguments={"optim": "adamw_torch", "learning_rate": 1e-3, "adam_epsilon": 1e-4}
)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    own = Context.require_gpu
    monkeypatch.setattr(Context, "require_gpu", lambda self, what, *more: "offload" in what or own(self, what, *more))
    with in_small_pieces():
        yield


def test_it_needs_a_gpu(lab):
    assert row(lab.sweep("model=llama", "offload=all")).reason == "offload=all needs a GPU"


@pytest.mark.parametrize("workload", ["adapter=full", "quantization=nf4"])
@pytest.mark.slow
def test_every_mode_is_equivalent_and_reports_its_host_memory(lab, as_on_a_gpu, workload):
    wide = "model=llama", "model.shape.intermediate_size=1024"
    report = lab.sweep(*wide, workload, "offload=activations,optimizer,all", "fusion=all")
    assert [(cell.verdict, cell.logic) for cell in rows(report)] == [("equivalent", "passed")] * 3
    inputs, state, both = (
        row(report, f"offload={mode}").host_memory_gb for mode in ("activations", "optimizer", "all")
    )
    assert both == pytest.approx(inputs + state)
    assert "host GB" in wording.number_columns(report, lab.manifest.settings.check)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("offload=activations checkpointing=none", "checkpointing is off"),
        ("offload=activations checkpointing=partial", "fewer than two layers were checkpointed"),
        ("offload=optimizer optimizer=paged-adamw-8bit", "moves its state by itself"),
        (
            "offload=optimizer optimizer._target_=transformers.Adafactor +optimizer.args.relative_step=false",
            "not known",
        ),
    ],
)
@pytest.mark.slow
def test_where_it_cannot_act_it_says_why(lab, as_on_a_gpu, overrides, cause):
    cell = row(lab.sweep("model=llama", "budget=2k", *overrides.split()))
    assert (cell.status, cause in cell.reason) == ("unsupported", True), cell.reason


def test_the_devices_memory_no_longer_grows_with_the_layers(lab, as_on_a_gpu):
    def peak(layers, mode):
        shape = f"model.shape.num_hidden_layers={layers}", "adapter.rank=1"
        training, _ = lab.build("model=llama", *shape, f"offload={mode}", "budget=1000")
        work = partial(training.backward, [[example(500)]])
        work()  # which makes the gradients, and pins the blocks
        pinned, found = training.applied.host_bytes, peak_bytes(work)
        assert training.applied.host_bytes == pinned
        return found

    one_input = 500 * 32 * 4
    assert peak(12, "none") - peak(4, "none") >= 7 * one_input
    assert peak(12, "activations") - peak(4, "activations") < one_input


def test_it_is_undone(lab, as_on_a_gpu):
    assert_undone(Subject(lab, "model=llama", "data.max_length=100", "offload=activations", "tiling.tokens=20"))


@pytest.mark.parametrize(
    "make",
    [
        torch.optim.AdamW,
        partial(torch.optim.AdamW, fused=True, amsgrad=True),
        partial(torch.optim.SGD, lr=0.1, momentum=0.9),
        bitsandbytes.optim.AdamW8bit,
    ],
)
def test_an_optimizer_steps_and_resumes_bit_for_bit(make):
    assert_steps_alike(make, "cpu")


def test_an_optimizer_gets_its_own_step_back():
    weights, optimizer, _ = trained(torch.optim.AdamW, "cpu", True, range(1))
    expected, plain, _ = trained(torch.optim.AdamW, "cpu", False, range(1))
    optimizer.offloaded.wanted = False
    for each in (optimizer, plain) * 2:
        each.step()
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    assert "offloaded" not in vars(optimizer)


def test_a_trainer_trains_and_resumes_the_same(tmp_path, as_on_a_gpu):
    ours, stock = WIDE.compare(tmp_path, ALL, 1e-3, strict=True, save_strategy="steps", save_steps=2)
    assert ours.optimizer.optimizer.offloaded.host_bytes > 0
    resumed = WIDE.run(tmp_path, ALL, resume=str(tmp_path / "checkpoint-2"), strict=True)
    assert (resumed.update - stock.update).norm() < 1e-3 * stock.update.norm()


def test_two_forward_passes_before_a_backward_pass(tmp_path, as_on_a_gpu):
    ours, _ = OWN_STEPS["KTO"].compare(tmp_path, ALL)
    assert "offload" not in ours.applied.left_out


def test_a_trainer_with_an_unknown_optimizer_goes_without(tmp_path, as_on_a_gpu):
    ours, _ = replace(WIDE, arguments={"optim": "adafactor", "learning_rate": 1e-3}).compare(tmp_path, ALL, 1e-2)
    assert list(ours.applied.left_out) == ["offload"]
    assert "Adafactor is not known" in ours.applied.left_out["offload"]


def test_a_plain_loop_must_hand_its_optimizer_over(as_on_a_gpu):
    applied = sweeper.apply(model := adapted(), ALL)
    (batch, *_) = applied.split(token_rows(4))
    with pytest.raises(BadInput, match=r"applied.prepare\(\)"):
        applied.loss(batch)
    optimizer = applied.prepare(torch.optim.AdamW(model.parameters()))
    applied.loss(batch).backward()
    optimizer.step()
    assert optimizer.offloaded.homes

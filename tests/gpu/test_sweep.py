"""Whole sweeps: the best known setup from the command line, and a search of short steps."""

from functools import partial

import pytest
import torch
from command import report_in, run
from lab import row

from sweeper.cell import memory
from sweeper.cell.timing import RetimedCell
from sweeper.options.base import Bound

TUNED = "batching=packed", "attention=cudnn", "fusion=triton", "checkpointing=partial", "budget=4k"
SHAPE = "num_hidden_layers=2", "hidden_size=512", "intermediate_size=1024", "num_attention_heads=8", "vocab_size=32000"
MODEL = "device=cuda", "model=qwen3-4b", *(f"model.shape.{key}" for key in SHAPE)
SHORT = *MODEL, "data=short", "step_tokens=2000", "adapter.rank=16", "adapter.dropout=0.05"
GRAPHED = "batching=packed", "fusion=triton", "checkpointing=none", "budget=4k", "graphs=cuda"


@pytest.mark.ampere
def test_the_tuned_setup_is_equivalent(tmp_path):
    quick = "step_tokens=8192", "timing.steps=1", "timing.seconds=0", "timing.rematch_seconds=0"
    baseline = (f"baseline.{option}" for option in TUNED)  # which saves a cell and its twin
    data = "data=benchmark", "data.max_length=5000"
    done = run(*MODEL, *data, *quick, *TUNED, *baseline, f"hydra.sweep.dir={tmp_path}")
    assert done.returncode == 0, done.stdout + done.stderr
    report = report_in(tmp_path)
    cell = row(report)
    assert (cell.id, cell.verdict, cell.logic) == (report.winner, "equivalent", "passed")
    proofs = " ".join(cell.proofs)
    assert all(words in proofs for words in ("cuDNN took", "Triton kernels for", "add in place", "were recomputed"))
    assert 0 < cell.peak_memory_gb < 10


@pytest.mark.ampere
def test_a_searched_cell_with_graphs_is_equivalent_and_has_a_profile(lab, monkeypatch):
    monkeypatch.setattr("sweeper.plan.search.CLEAR_LOSS", 1e3)  # other tests share the GPU
    eager = (prefix + option for option in GRAPHED[:-1] for prefix in ("", "baseline."))
    report = lab.sweep(*SHORT, "+experiment=auto", r"search.moves=[[graphs\=cuda]]", "check.logic=all", *eager)
    cell = row(report, "graphs=cuda")
    assert (cell.verdict, cell.logic) == ("equivalent", "passed"), cell.reason
    assert any("replays of CUDA graphs" in proof for proof in cell.proofs)
    shares = lab.folder.cell(cell.id).read_result().speed.shares
    assert 0.5 < sum(shares.values()) <= 1 + 1e-6
    assert min(shares[Bound.matmuls], shares[Bound.memory]) > 0


@pytest.mark.ampere
def test_the_pool_of_graphs_counts_in_the_peak(lab):
    training, steps = lab.build(*SHORT, *GRAPHED)
    run_worst = partial(training.run_worst_batches, steps)
    run_worst()
    memory.reset_peak(training.applied.device)
    run_worst()
    uncounted_gb, pooled_gb = torch.cuda.max_memory_allocated() / 1e9, training.applied.pooled_bytes / 1e9
    assert pooled_gb > 0.01
    assert memory.training_peak(training, run_worst).allocated_gb == pytest.approx(uncounted_gb + pooled_gb, rel=0.05)


@pytest.mark.ampere
def test_a_cell_with_graphs_gives_its_pool_back_while_it_waits_on_the_host(lab):
    losses = []
    for offload in (False, True):
        training, steps = lab.build(*SHORT, *GRAPHED, "adapter.dropout=0", "timing.steps=1")
        cell = RetimedCell(lambda training=training: training, steps.timed, offload)
        for _ in range(2):
            cell.take_turn(range(2))
        assert bool(training.applied.pooled_bytes) is not offload
        losses.append([metrics.loss.item() for metrics in cell.stopwatch.metrics])
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)


@pytest.mark.ampere
def test_the_count_of_kept_activations_is_what_the_gpu_allocates(lab):
    training, steps = lab.build(*SHORT, *GRAPHED[:2], "model.shape.num_hidden_layers=8", "checkpointing=full")
    counted_gb = memory.kept_gb_per_token(training, longest := steps.lengths[-1])

    def allocated_gb(copies):
        loss = training.applied.loss([longest] * copies, 1)
        assert loss.share.requires_grad
        return torch.cuda.memory_allocated() / 1e9

    allocated_gb(1)
    assert counted_gb == pytest.approx((allocated_gb(16) - allocated_gb(8)) / (8 * len(longest)), rel=0.1)

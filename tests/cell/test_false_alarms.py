"""Models and machines on which a correct setup must not be rejected, or must be told why it is."""

import os

import pytest
from lab import DENSE, row

from sweeper.config import DeviceKind
from sweeper.plan.cells import make_retiming
from sweeper.records import Job, files
from sweeper.report.outputs import gather
from sweeper.runtime.machine import has_exclusive_gpu
from sweeper.worker.retiming import retime

STOCHASTIC = "task._target_=stochastic.StochasticDepth"


@pytest.mark.parametrize("rate_name", ["drop_prob", "p", "chance", "keep"])
def test_stochastic_depth_is_switched_off_like_dropout(lab, rate_name):
    workload = lab.sweep(STOCHASTIC, f"+task.rate_name={rate_name}")
    assert workload.winner == workload.baseline


def test_randomness_that_cannot_be_switched_off_is_named_as_the_cause(lab):
    cell = row(lab.sweep(STOCHASTIC, "+task.rate_name=null"))  # the rate is a literal
    assert cell.verdict == "different"
    assert "DropPath '2' draws random numbers even with dropout off" in cell.reason


def test_a_stock_trainers_token_losses_follow_a_model_that_scales_its_heads_input(lab):
    ranks = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8}
    shape = DENSE | ranks | {"model_type": "minicpm3", "num_key_value_heads": 4, "dim_model_base": 8}
    lab.option("model", "minicpm3", {"shape": shape})
    cell = row(lab.sweep("model=minicpm3", "trainer=stock"))
    assert cell.verdict == "equivalent", cell.reason


@pytest.fixture
def gpu_3_is_exclusive(tmp_path, monkeypatch):
    tool = tmp_path / "bin" / "nvidia-smi"
    tool.parent.mkdir()
    tool.write_text('#!/bin/sh\ncase "$*" in *--id=3*) echo Exclusive_Process;; *) echo Default;; esac\n')
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tool.parent}:{os.environ['PATH']}")


@pytest.mark.usefixtures("gpu_3_is_exclusive")
def test_an_exclusive_gpu_is_named_as_the_reason_for_no_retiming(lab, monkeypatch):
    workload = lab.sweep("model=llama", "budget=100")
    for cell_id in (workload.baseline, row(workload).id):
        lab.retime(cell_id, 1)
    (study,) = lab.manifest.studies
    leaders = [cell for cell in study.cells if cell.competes]
    study.cells.append(job := make_retiming(leaders, gather(lab.folder, study), lab.manifest.settings.timing))
    study.prepared.machine.kind = DeviceKind.cuda

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    assert not has_exclusive_gpu()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    result = retime(Job(job, study.prepared, str(lab.path), study.cells[0].id), lab.folder)
    files.write(lab.folder.cell(job.id).result, result)
    assert any("exclusive-process mode" in warning for warning in lab.report().warnings)

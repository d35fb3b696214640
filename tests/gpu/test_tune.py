"""`tune` and `run` from the command line, on an ordinary script: this file."""

import sys
from functools import partial

import pytest
import torch
from jobs import Job, adapted, bare, token_rows

SETUP = "batching=packed", "fusion=triton", "graphs=cuda", "checkpointing=partial", "budget=1k"
SHAPE = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 256, "initializer_range": 0.02}
ARGUMENTS = {"use_cpu": not torch.cuda.is_available(), "bf16": True, "gradient_checkpointing": True}
ARGUMENTS |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "optim": "adamw_torch"}
ARGUMENTS |= {"learning_rate": 1e-4, "max_grad_norm": 1}


def model():
    return adapted(bare("qwen3", **SHAPE).bfloat16(), r=16, lora_dropout=0.05)


JOB = Job(model, rows=partial(token_rows, 24, 600), arguments=ARGUMENTS)


@pytest.mark.ampere
def test_the_tuned_setup_is_equivalent_and_all_of_it_runs(tmp_path):
    from command import OUT, report_in, run
    from lab import row
    from tuning import QUICK, make_winner

    command = "--", sys.executable, __file__
    done = run("tune", OUT, *QUICK, *SETUP, "check.logic=all", *command, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    report = report_in(tmp_path / "out")
    assert report.cell(report.baseline).verdict == "equivalent", done.stdout
    cell = row(report)
    assert (cell.verdict, cell.logic, cell.left_out) == ("equivalent", "passed", {}), done.stdout
    proofs = " ".join(cell.proofs)
    assert all(words in proofs for words in ("Triton kernels", "dropout of 0.05", "replays of CUDA graphs")), proofs
    assert 0 < cell.peak_memory_gb < 5

    make_winner(tmp_path / "out")
    done = run("run", "--strict", "out", *command, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "graphs=cuda" in done.stderr
    assert "without CUDA graphs" not in done.stderr
    assert "no current CUDA context" not in done.stderr


@pytest.mark.ampere
def test_a_search_proves_the_predicted_setup_in_the_job_of_its_survey(tmp_path):
    from command import OUT, report_in, run
    from tuning import QUICK

    done = run("tune", OUT, *QUICK, "launcher.retries=0", "--", sys.executable, __file__, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert not list(tmp_path.glob("out/jobs/*")), done.stderr
    cells = report_in(tmp_path / "out").cells
    assert any("fusion=triton" in cell.overrides and cell.verdict == "equivalent" for cell in cells), done.stdout


if __name__ == "__main__":
    assert torch.tensor(JOB.build("trained").train().training_loss).isfinite()

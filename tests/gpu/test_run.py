"""`sweeper run --` on a GPU that an ordinary script only just fits: this file."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from jobs import Job, adapted, bare

SHAPE = {"hidden_size": 1024, "head_dim": 128, "intermediate_size": 4096, "num_hidden_layers": 12}
SHAPE |= {"initializer_range": 0.02, "max_position_embeddings": 8192}
STEPS, LATE = 40, 30


def rows(*lengths):
    ids = (torch.randint(3, 250, (length,)).tolist() for length in lengths)
    return [{"input_ids": each, "labels": each} for each in ids]


def training_rows():
    lengths = torch.randint(100, 400, (8 * STEPS,)).tolist()
    lengths[8 * LATE : 8 * LATE + 4] = [6000, 5500, 6000, 5800]
    return rows(*lengths)


@pytest.mark.parametrize(("card", "dtype"), [("", "bf16"), ("t4", "fp16")])
def test_it_survives_a_late_long_batch_and_an_evaluation_under_a_memory_cap(tmp_path, card, dtype):
    from command import environment, report_in, run

    command = sys.executable, __file__, dtype
    env = {"SWEEPER_CARD": card or os.environ.get("SWEEPER_CARD", ""), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    subprocess.run(command, cwd=tmp_path, env=environment(**env), check=True)
    plain = json.loads((tmp_path / "outcome.json").read_text())

    done = run("run", "--", *command, 1.1 * plain["reserved"], cwd=tmp_path, **env)
    assert done.returncode == 0, done.stderr
    ours = json.loads((tmp_path / "outcome.json").read_text())
    assert ours["losses"] == pytest.approx(plain["losses"], rel=0.01)
    tried = [cell.overrides for cell in report_in(tmp_path / "outputs/LATEST").cells if cell.tokens_per_s]
    assert any({"batching=packed", "fusion=triton"} <= set(overrides) for overrides in tried), done.stderr


def main(dtype, cap_bytes=None):
    if cap_bytes:
        torch.cuda.set_per_process_memory_fraction(float(cap_bytes) / torch.cuda.mem_get_info()[1])
    arguments = {
        "use_cpu": False,
        dtype: True,
        "gradient_checkpointing": True,
        "max_steps": STEPS,
        "optim": "adamw_torch",
    }
    arguments |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "learning_rate": 1e-4}
    arguments |= {"eval_strategy": "steps", "eval_steps": 12, "per_device_eval_batch_size": 4, "max_grad_norm": 1}
    job = Job(
        lambda: adapted(bare("llama", **SHAPE).to(torch.bfloat16 if dtype == "bf16" else torch.float16), r=16),
        rows=training_rows,
        arguments=arguments,
        keywords=lambda _: {"eval_dataset": rows(*[6000] * 4)},
        then=lambda trainer: setattr(trainer, "_get_train_sampler", lambda *_: range(8 * STEPS)),
    )
    trainer = job.build("trained")
    trainer.train()
    losses = [entry[key] for entry in trainer.state.log_history for key in ("loss", "eval_loss") if key in entry]
    Path("outcome.json").write_text(json.dumps({"reserved": torch.cuda.max_memory_reserved(), "losses": losses}))


if __name__ == "__main__":
    main(*sys.argv[1:])

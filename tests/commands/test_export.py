"""The export command."""

import json
import shlex

import yaml
from lab import GLOBAL, row

from sweeper.cli import main


def test_what_is_lost_is_named_on_stderr_with_its_measured_cost(lab, capsys):
    workload = lab.sweep("batching=packed,padded")
    lab.retime(workload.baseline, 1.0)
    lab.retime(row(workload, "batching=packed").id, 0.5)
    lab.report()
    capsys.readouterr()
    assert main(["export", str(lab.folder.path), "--to", "llamafactory"]) == 0
    out, err = capsys.readouterr()
    assert yaml.safe_load(out)["packing"] is False
    assert "batching=padded in its place was -50% in speed" in err
    assert "were not measured" in err
    assert "sweeper.with_winner" in err


def test_flags_for_a_users_script(lab, capsys):
    mapping = {
        "liger": {"key": "kernels.liger"},
        "micro-tokens": {"key": "budget.tokens", "default": 16384},
        "ckpt-above": {"key": "checkpointing.threshold", "when": "checkpointing=above,partial"},
        "no-ckpt": {"when": "checkpointing=none"},
        "--dtype": {"key": "precision.dtype", "default": "fp32"},
        "odd name": {"key": "attention.backend"},
    }
    lab.option("experiment", "mine", {"flags": mapping}, GLOBAL)
    lab.sweep(
        "+experiment=mine", "checkpointing=above", "budget=8k", "baseline.checkpointing=above", "baseline.budget=8k"
    )
    capsys.readouterr()
    assert main(["export", str(lab.folder.path), "--to", "flags"]) == 0
    line, err = capsys.readouterr()
    assert err.split("decides them:")[1].split() == ["batching.layout=padded"]
    assert shlex.split(line) == ["--micro-tokens", "8192", "--ckpt-above", "8192", "--odd name", "sdpa"]
    assert json.loads((lab.folder.path / "report.json").read_text())["workloads"][0]["flags"] == line.strip()

    (lab.path / "flags.yaml").write_text("size: {key: budget.token}")
    assert main(["export", str(lab.folder.path), "--to", "flags", "--flags", str(lab.path / "flags.yaml")]) == 2
    assert "Did you mean 'budget.tokens'" in capsys.readouterr().err


def test_one_of_several_workloads_must_be_chosen(lab, capsys):
    workload = lab.sweep("seed=0,1")
    assert main(["export", str(lab.folder.path), "--to", "trainer"]) == 2
    assert f"--workload {workload.id}" in capsys.readouterr().err
    assert main(["export", str(lab.folder.path), "--to", "trainer", "--workload", workload.id]) == 0

"""The winner in other trainers' words."""

import json
import shlex
from dataclasses import fields

import pytest
import yaml
from lab import row
from transformers import TrainingArguments
from trl import SFTConfig

from sweeper.cli import main
from sweeper.config import DeviceKind, Lengths, Workload
from sweeper.integrations.exports import export
from sweeper.options.attention import Backend
from sweeper.options.base import TRAINERS
from sweeper.records.report import Winner

GLOBAL = "# @package _global_\n"
D = "precision=bf16", "kernels=liger", "checkpointing=above", "budget=8k"


@pytest.fixture
def winner(lab):
    def of(*overrides, longest=9654):
        setup = lab.ask(*overrides).requests[0].candidates[0].setup
        setup.attention.backend = setup.attention.backend or Backend.sdpa
        figures = dict.fromkeys(("tokens_per_s", "speedup", "peak_memory_gb", "device"))
        facts = {"device_kind": DeviceKind.cuda, "lengths": Lengths(1000, longest)}
        return Winner(cell="", overrides=[], setup=setup, workload=Workload(step_tokens=32768), **figures, **facts)

    return of


@pytest.mark.parametrize(("target", "kind"), [("trainer", TrainingArguments), ("trl", SFTConfig)])
def test_every_key_is_one_of_the_trainers_own(winner, target, kind):
    settings = export(winner(*D, "compile=autotune", "batching=packed"), target).settings
    assert settings.keys() <= {field.name for field in fields(kind)}


def test_false_values_are_written_and_unchosen_liger_kernels_are_off(winner):
    settings = export(winner(*D, "compile=layers"), "trainer").settings
    assert (settings["bf16"], settings["fp16"], settings["tf32"]) == (True, False, False)
    assert {name for name, on in settings["liger_kernel_config"].items() if on} == {"rms_norm", "swiglu", "geglu"}
    assert settings["liger_kernel_config"]["rope"] is False
    axolotl = export(winner(*D), "axolotl").settings
    assert (axolotl["liger_glu_activation"], axolotl["liger_rope"], axolotl["lora_mlp_kernel"]) == (True, False, False)
    assert "all or nothing" in export(winner(*D), "llamafactory").gaps["kernels"]


@pytest.mark.parametrize(("longest", "expected"), [(9654, (1, 33, True)), (2000, (4, 8, False))])
def test_the_nearest_batch_keeps_the_longest_example_within_what_was_measured(winner, longest, expected):
    settings = export(winner(*D, longest=longest), "trainer").settings
    keys = "per_device_train_batch_size", "gradient_accumulation_steps", "gradient_checkpointing"
    assert tuple(settings[key] for key in keys) == expected


@pytest.mark.parametrize("target", TRAINERS)
def test_fixed_batches_lose_nothing_and_a_budget_always_does(winner, target):
    assert not export(winner("precision=bf16", "batching=fixed", "budget=8k"), target).gaps
    assert export(winner(*D), target).gaps.keys() >= {"budget", "checkpointing"}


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
    line = capsys.readouterr().out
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

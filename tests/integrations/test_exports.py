"""The winner as other trainers' settings."""

from dataclasses import fields

import pytest
import yaml
from trainers import CLASSES, assert_is_the_reference, first_gradient, make
from transformers import TrainingArguments
from trl import SFTConfig

from sweeper.cli import main
from sweeper.config import DeviceKind, Lengths, Workload
from sweeper.integrations.exports import export
from sweeper.options.attention import Backend
from sweeper.options.base import TRAINERS
from sweeper.records.report import Winner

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


@pytest.mark.parametrize("target", CLASSES)
def test_the_real_trainer_from_the_export(tuned, target, tmp_path, capsys):
    folder, examples = tuned
    assert main(["export", str(folder), "--to", target]) == 0
    settings = yaml.safe_load(capsys.readouterr().out)
    settings["gradient_accumulation_steps"] = 6  # so that the first step holds all six
    assert_is_the_reference(first_gradient(make(*CLASSES[target], examples, tmp_path, **settings)), examples)

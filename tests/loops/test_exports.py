"""The winner as other trainers' settings."""

import subprocess
import sys
from dataclasses import dataclass, replace

import pytest
import yaml
from command import environment
from export_cases import USUAL, as_on_a_gpu, exported_settings, winner_of
from outside import skip_without
from trainers import CLASSES, assert_is_the_reference, first_gradient, make
from transformers import AttentionInterface

from sweeper.cli import main
from sweeper.config import AdapterKind, DeviceKind, Flag, Lengths, Workload
from sweeper.exports import export, unmapped
from sweeper.options.attention import Backend
from sweeper.options.base import TRAINERS, Destination, Export, Option
from sweeper.options.compile import Compile
from sweeper.options.precision import Dtype, Precision
from sweeper.options.setup import SETUP_GROUPS
from sweeper.records import Winner, group_of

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


@pytest.mark.parametrize("target", CLASSES)
def test_the_trainers_own_config_class_takes_every_export_as_it_is(target, tmp_path):
    from torch._inductor import list_mode_options

    for settings in exported_settings(target):
        with as_on_a_gpu():
            arguments = CLASSES[target][1](str(tmp_path), report_to="none", **settings)
        assert {key: getattr(arguments, key) for key in settings} == settings
        assert settings.get("torch_compile_mode", "default") in list_mode_options()
        attention = settings.get("model_init_kwargs", {}).get("attn_implementation", "eager")
        assert attention in ("eager", *AttentionInterface().valid_keys())


@pytest.mark.slow
def test_axolotls_and_llamafactorys_own_config_classes_take_every_export(pytestconfig):
    """The script fetches their wheels from the package index."""
    script = [sys.executable, "tests/checks/export_keys.py"]
    done = subprocess.run(script, cwd=pytestconfig.rootpath, capture_output=True, text=True, env=environment())
    if "No matching distribution" in done.stderr:
        skip_without("the package index")
    assert (done.returncode, done.stdout.count(" 0 refused")) == (0, 2), done.stdout + done.stderr


@pytest.mark.parametrize(
    ("target", "overrides", "expected", "named"),
    [
        ("axolotl", "attention=flash", {"attn_implementation": "sdpa"}, "cannot run flash"),
        (
            "axolotl",
            "attention=cudnn batching=packed",
            {"attn_implementation": "flash_attention_2", "batch_flattening": True},
            "needs the flash-attn package",
        ),
        ("axolotl", "compile=layers", {"torch_compile": True, "torch_compile_regional": False}, "the whole model"),
        ("axolotl", "compile=autotune checkpointing=none", {"torch_compile_regional": True}, "cannot autotune"),
        ("llamafactory", "attention=flash3", {"flash_attn": "sdpa"}, "cannot run flash3"),
        ("axolotl", "deterministic=true", {"sequence_len": 9654, "full_determinism": True}, ""),
        ("llamafactory", "deterministic=true", {"cutoff_len": 9654, "full_determinism": True}, ""),
    ],
)
def test_a_value_that_the_trainer_runs_is_written_and_the_gap_is_named(winner, target, overrides, expected, named):
    exported = export(winner("precision=bf16", "budget=8k", *overrides.split()), target)
    assert exported.settings.items() >= expected.items()
    assert named in " ".join(exported.gaps.values())


@pytest.mark.parametrize("target", TRAINERS)
@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("fusion=triton", "Triton kernels"),
        ("fusion=optimizer", "adamw_torch_fused"),
        ("graphs=cuda", "no such setting"),
        ("parallel=fsdp", "FSDP"),
        ("parallel=zero", "ZeRO"),
        ("kernels=fla", "fla"),
        ("kernels.patch=my.patch", "my.patch"),
        ("precision=fp8", "fp8"),
    ],
)
def test_what_no_trainer_has_is_named(winner, target, override, named):
    precision = [] if "precision" in override else ["precision=bf16"]
    swept = winner("budget=8k", override, *precision)
    swept.setup.precision.dtype = Dtype.bf16
    assert named in export(swept, target).gaps[group_of(override)]


@pytest.mark.parametrize(
    ("target", "precision", "adapter", "named"),
    [
        ("axolotl", Precision(Dtype.bf16), AdapterKind.full, "trainable weights in bf16"),
        ("llamafactory", Precision(Dtype.fp32), AdapterKind.lora, "frozen weights in 16 bits"),
        ("trainer", Precision(Dtype.bf16, pure=True), AdapterKind.lora, "autocast_adapter_dtype"),
    ],
)
def test_weights_in_another_dtype_are_a_gap(target, precision, adapter, named):
    assert named in export(winner_of(replace(USUAL, precision=precision), adapter=adapter), target).gaps["precision"]


def test_a_new_option_or_field_is_a_gap_until_its_export_is_written():
    @dataclass
    class Silent(Option):
        def export(self, to):
            return Export()

    @dataclass
    class Grown(Compile):
        fullgraph: bool = False

    to = Destination("trl", USUAL, Workload(), Lengths(1, 1))
    assert Silent().full_export(to).gap == "It has no such setting."
    assert (Grown().full_export(to).gap, Grown(fullgraph=True).full_export(to).gap) == (
        None,
        "It has no setting for fullgraph=True.",
    )
    for group in SETUP_GROUPS:  # one that writes settings must say for which of its fields
        option = getattr(USUAL, group)
        assert option.export_covers or not option.export(to).settings, group


def test_the_parts_that_no_flag_stands_for_are_listed(lab):
    overrides = "precision=bf16 kernels=liger kernels.patch=my.patch budget=8k attention=sdpa fusion=loss graphs=cuda"
    choice = lab.ask(*overrides.split(), "deterministic=true", "+knobs.a.b=1").requests[0].candidates[0]
    mapping = {
        "liger": Flag(when="kernels=liger"),
        "tokens": Flag("budget.tokens", default=8192),
        "dtype": Flag("precision.dtype", when="compile=layers"),
        "checkpoint": Flag(when="checkpointing=full,above"),
        "attention": Flag("attention.backend"),
    }
    assert set(unmapped(mapping, choice.setup, choice.overrides)) == {
        *("precision.dtype=bf16", "kernels.patch=my.patch", "batching.layout=padded", "fusion.loss=true"),
        *("graphs.kind=cuda", "deterministic=true", "knobs.a.b=1"),
    }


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

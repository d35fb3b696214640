"""What Hydra's users type means the same as plain overrides."""

import shlex
import shutil

import pytest
import yaml

from sweeper.errors import BadInput
from sweeper.launch import sbatch
from sweeper.options.named import CONF
from sweeper.plan import requests
from sweeper.plan.command_line import reading
from sweeper.plan.composer import composing, override
from sweeper.plan.presets import ConfigFlags
from sweeper.plan.tuning import read_tuning

SLURM = "hydra/launcher=submitit_slurm"
COMPOSED = {}  # Hydra's work, shared between the tests that have no options of their own


@pytest.fixture(autouse=True)
def write(tmp_path, monkeypatch):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())

    def sharing(presets):
        return composing(presets, None if presets.folders else COMPOSED)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sweeper.plan.command_line.composing", sharing)
    return write


def ask(typed="", **flags):
    with reading(shlex.split(typed), ConfigFlags(**flags)) as line:
        return requests.read(line.overrides, line.composer)


def setups(asked):
    request = asked.requests[0]
    return request.workload, request.baseline, request.candidates, asked.settings


def refusal(typed="", **flags):
    with pytest.raises(BadInput) as caught:
        ask(typed, **flags)
    return str(caught.value)


BODY = "adapter: {rank: 8}\nbudget: {tokens: 99}\nhydra:\n  sweeper:\n    params:\n      kernels: none,liger\n"


@pytest.mark.parametrize(
    "start",
    [
        "defaults: [config, _self_, override precision: bf16]\n",
        "defaults: [precision: bf16, _self_]\n",
        "defaults: [inner, _self_]\n",
        "\ufeffprecision: bf16\r\n",
    ],
)
def test_a_primary_config_is_its_overrides_and_leaves_the_baseline_alone(write, start):
    write("my conf/inner.yaml", "defaults: [precision: bf16]")
    write("my conf/mine.yaml", start + BODY)
    expected = ask("precision=bf16 adapter.rank=8 budget.tokens=99 kernels=none,liger")
    assert setups(ask(config_path="my conf", config_name="mine")) == setups(expected)


def test_the_command_line_wins_over_the_file_wherever_that_is_found(write):
    write("conf/mine.yaml", "defaults: [model: own, _self_]\nseed: 3\nstep_tokens: ${seed}\n" + BODY)
    write("conf/model/own.yaml", "path: org/name")
    for flags in ({"config_name": "conf/mine.yaml"}, {"config_name": "mine", "config_dir": "conf"}):
        workload, _, (candidate,), _ = setups(ask("seed=5 kernels=liger ~adapter.rank", **flags))
        assert (workload.model.path, workload.step_tokens, workload.adapter.rank) == ("org/name", 5, 32)
        assert candidate.options["kernels"] == "liger"


@pytest.mark.slow
def test_a_copy_of_our_folder_changes_only_what_was_edited(write, tmp_path):
    shutil.copytree(CONF, "copy")
    write("copy/config.yaml", (CONF / "config.yaml").read_text() + "\nselect: {memory_gb: 9}\n")
    with reading([], ConfigFlags(config_path="copy")) as line:
        assert line.given == ["select.memory_gb=9"]
        assert read_tuning(line.overrides, ["python"], line.composer).requests[0].search
    write("copy/budget/4k.yaml", "tokens: 1")
    assert "would hide it" in refusal(config_path="copy")


def test_a_primary_config_holds_an_experiment_named_setups_and_own_groups(write):
    write("conf/activation/mine.yaml", "_target_: my_options.Activation\nslope: 1")
    write(
        "conf/config.yaml",
        "defaults: [config_of_mine, experiment: ladder, activation: mine, _self_]\nactivation: {slope: 2}\n"
        "setups: {'my own: 1': {use: [\"kernels.patch='a.b'\"]}}",
    )
    write("conf/config_of_mine.yaml", "launcher: {setup: ['echo \"it''s $HOME\"']}")
    _, _, candidates, settings = setups(ask("~setups.E", config_path="conf"))
    assert [each.name for each in candidates] == [*"ABCD", "my own: 1"]
    assert {"activation=mine", "activation.slope=2", "kernels.patch='a.b'"} <= set(candidates[-1].overrides)
    assert (settings.select.memory_gb, settings.launcher.setup) == (72, ['echo "it\'s $HOME"'])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("adapter: {rnak: 3}", "Did you mean 'adapter.rank'"),
        ("seed: many", "Bad value for seed"),
        ("- a list", "must hold keys and values"),
        ("a: [", "mine.yaml cannot be read"),
        ("defaults: [override precision: bf16]", "start the list with `- config`"),
        ("defaults: [precision: bf17]", "bf17"),
    ],
)
def test_a_bad_primary_config(write, text, words):
    write("mine.yaml", text)
    assert words in refusal(config_name="mine")


def test_a_primary_config_that_is_not_there(write):
    assert "Name its folder with --config-path" in refusal(config_name="mien")
    write("mine.yaml", "")
    assert "Did you mean 'mine'" in refusal(config_name="mien")
    assert "--config-path nowhere is not a folder" in refusal(config_path="nowhere")


def test_multirun_yaml_runs_the_same_sweep_again(write, monkeypatch):
    monkeypatch.setenv("PRIVATE", "never written")
    write("conf/budget/own.yaml", "tokens: 77")
    typed = ["budget=own,4k", "hydra.job.env_copy=[PRIVATE]", SLURM, "hydra.launcher.qos=high"]
    with reading(typed, ConfigFlags("conf")) as line:
        record = line.multirun()
    assert record["hydra"]["overrides"] == {"task": typed[:1], "hydra": typed[1:]}
    assert "never written" not in str(record)
    write("out/multirun.yaml", yaml.safe_dump(record))
    assert setups(ask(config_path="out", config_name="multirun")) == setups(ask(shlex.join(typed), config_dir="conf"))


@pytest.mark.parametrize(
    ("typed", "same"),
    [
        ("kernels=liger,none kernels.patch=a.b ~kernels", ""),
        ("~check.min_cosine +experiment=fixed_point", "+experiment=fixed_point check.min_cosine=null"),
        ("+experiment=fixed_point ~experiment ~select.memory_gb +knobs.a=1 ~knobs.a=1", ""),
        ("+experiment=fixed_point ~budget=48k ~controls", "+experiment=fixed_point budget=auto ~controls.drowned"),
        (f"{SLURM} ~hydra/launcher", ""),
    ],
)
def test_a_deleted_key_returns_to_its_default(typed, same):
    assert setups(ask(typed)) == setups(ask(same))


def test_a_deleted_axis_of_an_experiment_is_not_swept(write):
    write("conf/experiment/axes.yaml", "# @package _global_\n" + BODY)
    assert len(setups(ask("+experiment=axes ~kernels", config_dir="conf"))[2]) == 1


def test_the_plugins_keys_reach_sbatch():
    keys = "partition=gpu timeout_min=180 cpus_per_task=8 mem_gb=64 gpus_per_task=1 array_parallelism=3 exclude=n1"
    typed = [SLURM, *(f"hydra.launcher.{key}" for key in keys.split()), "hydra.launcher.setup=['echo \\${HOME}']"]
    settings = ask(shlex.join([*typed, "+hydra.launcher.additional_parameters={mail_type:END}"])).settings
    sbatch.validate(settings)
    options = sbatch.for_cells(settings, processes=1)
    expected = {"partition": "gpu", "time": 180, "cpus_per_task": 8, "mem": "65536M", "gpus_per_node": "1"}
    assert options.items() >= (expected | {"array_parallelism": 3, "setup": ["echo ${HOME}"]}).items()
    assert options["additional_parameters"].items() >= {"exclude": "n1", "mail_type": "END"}.items()
    assert settings.launcher.timeout_s == 180 * 60
    assert override(settings, ["hydra.launcher.timeout_min=5"], ["launcher"]).launcher.time_min == 5


def test_a_launcher_file_with_the_plugins_defaults_spelt_out(write):
    write(
        "conf/hydra/launcher/cluster.yaml",
        "defaults: [submitit_slurm]\nsubmitit_folder: ${hydra.sweep.dir}/.submitit/%j\nname: ${hydra.job.name}\n"
        "tasks_per_node: 1\nstderr_to_stdout: false\nsignal_delay_s: 120\nmax_num_timeout: 0\nsrun_args: null\n"
        "partition: gpu\nqos: low\naccount: lab\ncomment: ${hydra.job.name}",
    )
    write("conf/config.yaml", "defaults: [_self_, override hydra/launcher: cluster]\nlauncher: {account: mine}")
    found = ask("launcher.qos=high hydra.launcher.account=typed", config_path="conf").settings.launcher
    assert (found.kind, found.partition, found.qos, found.account) == ("slurm", "gpu", "high", "typed")
    assert found.sbatch == {"comment": "sweeper"}


def test_the_local_launcher_the_run_folder_and_hydras_resolver(write, tmp_path):
    write("more/budget/own.yaml", "tokens: 77")
    asked = ask(
        "hydra/launcher=submitit_local hydra.launcher.timeout_min=2 hydra.launcher.gpus_per_node=0 hydra.run.dir=here "
        "data.path=${hydra:runtime.cwd}/rows.csv +hydra.job.env_set.THREADS=1 hydra.searchpath=[file://more] budget=own"
    )
    workload, _, (candidate,), settings = setups(asked)
    assert (settings.launcher.kind, settings.launcher.timeout_s, settings.device) == ("local", 120, "cpu")
    assert (str(asked.folder), settings.env, candidate.setup.budget_tokens) == ("here", {"THREADS": "1"}, 77)
    assert workload.data.path == f"{tmp_path}/rows.csv"


def test_hydras_settings_without_effect_are_named():
    typed = ["hydra.job.chdir=true", "hydra/job_logging=disabled", "hydra.sweep.subdir=x", "hydra.mode=MULTIRUN"]
    with reading(typed, ConfigFlags()) as line:
        assert sorted(line.ignored) == ["hydra.job.chdir", "hydra.job_logging", "hydra.sweep.subdir"]


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        (f"{SLURM} hydra.launcher.tasks_per_node=4", "tasks_per_node cannot be set: a cell starts its own processes"),
        (f"{SLURM} hydra.launcher.max_num_timeout=3", "resume DIR --failed"),
        (f"{SLURM} hydra.launcher.partiton=gpu", "Did you mean 'hydra.launcher.partition'"),
        (f"{SLURM} +hydra.launcher.srun_args=[-v]", "Unknown key 'hydra.launcher.srun_args'"),
        (f"{SLURM} hydra.launcher.qos=a launcher.qos=b", "both are given"),
        (f"{SLURM} launcher=local", "both are given"),
        (f"{SLURM} hydra.launcher.cpus_per_task=2 hydra.launcher.cpus_per_gpu=3", "both set launcher.cpus"),
        ("hydra.launcher.partition=gpu", "needs hydra/launcher=submitit_slurm"),
        ("hydra/launcher=joblib", "submitit_slurm"),
        ("hydra.sweeper._target_=optuna.Sweeper", "+experiment=auto"),
        ("hydra.searchpath=[pkg://nowhere.conf]", "no package 'nowhere'"),
        ("hydra.launcher=submitit_slurm", "with a slash: hydra/launcher=submitit_slurm"),
        ("~", "names no key"),
        ("~adapter.rnak", "Did you mean 'adapter.rank'"),
        ("~adapter.rank=7", "adapter.rank is 32"),
    ],
)
def test_what_cannot_be_honoured_is_named(typed, words):
    assert words in refusal(typed)

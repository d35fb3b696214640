"""What a sweep takes from the environment: its choice of GPUs, and never its secrets."""

import json

import pytest

from sweeper.cli import main
from sweeper.config import DeviceKind, Machine, Settings
from sweeper.launch import processes
from sweeper.launch.local import visible_gpus
from sweeper.launch.slurm import SlurmLauncher
from sweeper.launch.supervisor import Gpu, Supervisor
from sweeper.plan import secrets
from sweeper.records import Folder


@pytest.mark.parametrize("value", ["baseline", "precision", "gpt2-124m", "Qwen/Qwen3-0.6B", "checkpointing"])
def test_a_value_that_a_variable_shares_by_chance_is_no_secret(monkeypatch, value):
    monkeypatch.setenv("CACHE_KEY", value)
    secrets.refuse_those_of_environment(json.dumps({"command": [f"model={value}"], value: 1}), variables_read=["HOME"])


@pytest.mark.parametrize(
    ("name", "value", "line"),
    [
        ("DB_PASSWORD", 'plain "words"', "${oc.env:DB_PASSWORD}"),
        ("HF_TOKEN", "hf_" + "aB" * 17, "'login hf_" + "aB" * 17 + "'"),
        ("DB_PASSWORD", "plain-words", "'export DB_PASSWORD=plain-words'"),
        ("INDEX", "https://me:plain-words@index.invalid", "'echo https://me:plain-words@index.invalid'"),
    ],
)
def test_a_secret_that_was_interpolated_or_pasted_is_refused(monkeypatch, capsys, name, value, line):
    monkeypatch.setenv(name, value)
    assert main(["--dry-run", "launcher=slurm", f"launcher.setup=[{line}]"]) == 2
    assert "holds a secret" in capsys.readouterr().err


@pytest.mark.parametrize(("nvidia_driver", "names"), [(None, ["2", "3"]), ("570.1", ["0", "1"])])
def test_the_hip_variable_chooses_the_gpus_only_on_rocm(monkeypatch, nvidia_driver, names):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "2,3")
    gpus = visible_gpus(Machine(DeviceKind.cuda, gpus=["a", "b"], driver=nvidia_driver))
    assert [gpu.visible_as for gpu in gpus] == names


def test_a_worker_is_given_its_gpu_in_both_variables(tmp_path, monkeypatch):
    def start(*_, env, **__):
        raise SystemExit(env)

    monkeypatch.setattr(processes, "start", start)
    supervisor = Supervisor(Folder(tmp_path), "cell", 1, [Gpu("3", "b")])
    supervisor.cell_folder = Folder(tmp_path).cell("cell")
    supervisor.cell_folder.path.mkdir(parents=True)
    with pytest.raises(SystemExit) as started:
        supervisor._worker(supervisor.cell_folder.log).__enter__()
    assert started.value.code.items() >= {"CUDA_VISIBLE_DEVICES": "3", "HIP_VISIBLE_DEVICES": "3"}.items()


def test_jobs_are_looked_for_when_their_record_is_damaged(tmp_path):
    assert not SlurmLauncher(Folder(tmp_path), Settings()).may_have_jobs
    Folder(tmp_path).submissions.write_text('{"cells": {"a')
    assert SlurmLauncher(Folder(tmp_path), Settings()).may_have_jobs

"""What SLURM is asked for."""

import pytest

from sweeper.config import Launcher, LauncherKind, Settings
from sweeper.launch import sbatch


@pytest.mark.parametrize(("given", "held_gb", "asked"), [(None, 40, None), (16, 4, "16384M"), (16, 40, "51200M")])
def test_slurm_is_asked_for_the_memory_of_all_retimed_cells(given, held_gb, asked):
    settings = Settings(launcher=Launcher(LauncherKind.slurm, mem_gb=given))
    assert sbatch.for_cells(settings, 1, held_gb)["mem"] == asked


@pytest.mark.parametrize(
    ("given", "asked"),
    [(None, "gpu:4"), ("gpu", "gpu:4"), ("gpu:h100:1", "gpu:h100:4"), ("gpu:3090ti,nvme:9", "gpu:3090ti:4,nvme:9")],
)
def test_slurm_is_asked_for_one_gpu_per_process(given, asked):
    options = sbatch.for_cells(Settings(launcher=Launcher(LauncherKind.slurm, gres=given)), processes=4)
    assert (options["gres"], options["cpus_per_task"]) == (asked, 16)


def test_only_the_choice_of_nodes_identifies_a_cluster():
    def place(**launcher):
        return sbatch.cluster(Settings(launcher=Launcher(LauncherKind.slurm, **launcher)))

    assert place(constraint="a100") == place(constraint="a100", time_min=5) != place(constraint="h100")


@pytest.mark.parametrize(
    ("launcher", "variables", "asked"),
    [
        ({}, {}, {"gres": "gpu:4"}),
        ({"gpus_per_node": 1}, {"GRES": "gpu:a100:1"}, {"gpus_per_node": "4"}),
        ({"gpus_per_node": 0}, {"GPUS": "1"}, {}),
        ({"sbatch": {"gpus": "h100:16"}}, {}, {"gpus_per_node": "h100:8"}),
        ({"sbatch": {"gpus-per-task": 1}}, {"GRES": "nvme:9"}, {"gres": "nvme:9", "gpus_per_task": "4"}),
        ({}, {"GPUS_PER_NODE": "a100:1"}, {"gpus_per_node": "a100:4"}),
        ({}, {"GRES": "nvme:9"}, {"gres": "nvme:9,gpu:4"}),
    ],
)
def test_each_node_gets_the_gpus_of_its_own_processes(monkeypatch, launcher, variables, asked):
    for name, value in variables.items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    options = sbatch.for_cells(Settings(launcher=Launcher(LauncherKind.slurm, nodes=2, **launcher)), processes=8)
    given = options | options["additional_parameters"]
    assert {name: given[name] for name in sbatch.GPU_OPTIONS if name in given} == asked
    assert (options["nodes"], options["cpus_per_task"], sbatch.variables_beside(options)) == (2, 16, {})


def test_the_environment_and_the_number_of_nodes_identify_a_cluster_too(monkeypatch):
    def place(**launcher):
        return sbatch.cluster(Settings(launcher=Launcher(LauncherKind.slurm, **launcher)))

    plain, named = place(), place(partition="a100")
    assert place(nodes=2) != plain
    monkeypatch.setenv("SBATCH_PARTITION", "a100")
    assert place() == named != plain


def test_a_follow_up_job_is_handed_no_exported_value(monkeypatch):
    monkeypatch.setenv("SBATCH_EXPORT", "HOME,HF_TOKEN=secret")
    assert sbatch.variables_to_hand_on() == {"SBATCH_EXPORT": "HOME,HF_TOKEN"}

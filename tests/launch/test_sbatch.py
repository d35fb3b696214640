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

"""--help, --cfg and --info."""

import pytest
import yaml
from command import run

from sweeper.cli import main


def test_cfg_job_shows_the_first_point_of_a_grid(capsys):
    assert main(["-m", "budget=4k,8k", "--cfg", "job"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["budget"] == {"tokens": 4096}


def test_help_lists_a_users_options(lab, capsys):
    assert main(["--help", "--config-dir", str(lab.conf)]) == 0
    assert "granite" in capsys.readouterr().out


def test_cfg_shows_one_package_resolved_and_with_hydras_launcher_mapped(capsys):
    launcher = ["hydra/launcher=submitit_slurm", "hydra.launcher.qos=high", "launcher.cpus=${adapter.rank}"]
    assert main([*launcher, "--cfg", "job", "-p", "launcher", "--resolve"]) == 0
    assert yaml.safe_load(capsys.readouterr().out).items() >= {"kind": "slurm", "qos": "high", "cpus": 32}.items()
    assert main(["--cfg", "hydra", "--resolve", "--package", "hydra.job.name"]) == 0
    assert capsys.readouterr().out == "sweeper\n"
    assert main(["--cfg", "job", "-p", "nothing"]) == 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["--info"], ["Config search path", "tokens: 4096"]), (["-i", "defaults-tree"], ["budget: 4k"])],
)
def test_info_describes_the_first_point(arguments, words, tmp_path):
    done = run(*arguments, "budget=4k,8k", cwd=tmp_path)  # not in this process, whose logging Hydra would take over
    assert all(each in done.stdout for each in words), done.stderr
    assert not list(tmp_path.iterdir())

"""--help and --cfg."""

import yaml

from sweeper.cli import main


def test_cfg_job_shows_the_first_point_of_a_grid(capsys):
    assert main(["-m", "budget=4k,8k", "--cfg", "job"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["budget"] == {"tokens": 4096}


def test_help_lists_a_users_options(lab, capsys):
    assert main(["--help", "--config-dir", str(lab.conf)]) == 0
    assert "granite" in capsys.readouterr().out
